"""Turn a Harbor task's folder into an Inspect sample, with its metadata and its sandbox."""

import logging
import math
import os
from pathlib import Path
from typing import Any

from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec
from pydantic import BaseModel

from vmsweep.common.errors import InputError
from vmsweep.contracts.composition import Composition, literal, template
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.tasks.harbor.library import TaskDefinition
from vmsweep.tasks.sandbox.uploads import Upload

LOGS = "/logs"
TESTS = "/tests"
SOLUTION = "/solution"
_DEFAULT_DISK_MIB = 16 << 10
_DEFAULT_MEMORY_MIB = 2048

logger = logging.getLogger(__name__)


class HarborPhase(BaseModel):
    """This says how one of a task's scripts is run: its solution or its verifier."""

    files: Upload | None = None
    seconds: int | None = None
    user: str | None = None
    env: dict[str, str] = {}
    """The values use Compose's syntax for variables."""
    network: str | None = None
    """This is the task's own network policy for the phase, or None if the task does not restrict the network."""


class HarborRow(BaseModel):
    """This is the metadata of a Harbor task's sample."""

    unsupported: str | None = None
    """This says why vmsweep cannot run the task, if it cannot."""
    agent_seconds: int | None = None
    agent_user: str | None = None
    solution: HarborPhase = HarborPhase()
    """The solution's network policy applies to the agent too."""
    verifier: HarborPhase = HarborPhase()
    workdir_files: Upload | None = None
    about: dict[str, Any] = {}
    """This holds the `metadata` table of the task.toml."""


def task_name(given_path: str, task: TaskDefinition) -> str:
    """Return the name in the task.toml, or else the name of the task's folder."""
    if task.config["task"]:
        return str(task.config["task"]["name"])
    return os.path.basename(os.path.abspath(os.path.expanduser(given_path)))


def sample(
    id: str, given_path: str, task: TaskDefinition, *, memory: int | None, force_build: bool, needs_solution: bool
) -> Sample:
    """Return the sample for one task. If the task cannot run, the sample has no sandbox, and its metadata says why.

    `given_path` is the task's folder as the user wrote it. `memory`, in bytes, overrides the task's own limit.
    """
    folder = Path(given_path).expanduser().resolve()
    has_solution = (folder / "solution/solve.sh").is_file()
    reason = _unsupported_reason(folder, task)
    if not reason and needs_solution and not has_solution:
        reason = "it has no solution/solve.sh"
    if reason:
        metadata = HarborRow(unsupported=reason).model_dump(mode="json")
        return Sample(task.instruction or "None.", id=id, metadata=metadata)
    row = _row(id, given_path, folder, config=task.config, has_solution=has_solution)
    composition = _composition(id, folder, task.config["environment"], row, memory=memory, force_build=force_build)
    sandbox = SandboxEnvironmentSpec("vm", composition)
    return Sample(task.instruction, id=id, metadata=row.model_dump(mode="json"), sandbox=sandbox)


def _row(id: str, given_path: str, folder: Path, config: dict[str, Any], has_solution: bool) -> HarborRow:
    agent, verifier, environment = config["agent"], config["verifier"], config["environment"]
    seconds = None if agent["timeout_sec"] is None else math.ceil(agent["timeout_sec"])
    user = _user(agent["user"])
    # As in Harbor, the files of `environment` go to the working folder unless a build or a compose file uses them.
    names = os.listdir(folder / "environment") if (folder / "environment").is_dir() else []
    has_loose_files = bool(names) and "Dockerfile" not in names and "docker-compose.yaml" not in names
    return HarborRow(
        agent_seconds=seconds,
        agent_user=user,
        solution=HarborPhase(
            files=Upload.of(os.path.join(given_path, "solution"), SOLUTION, scripts=True) if has_solution else None,
            seconds=seconds,
            user=user,
            env={name: template(value) for name, value in config["solution"]["env"].items()},
            network=_network_policy(id, agent if agent["network_mode"] else environment),
        ),
        verifier=HarborPhase(
            files=Upload.of(os.path.join(given_path, "tests"), TESTS, scripts=True),
            seconds=math.ceil(verifier["timeout_sec"]),
            user=_user(verifier["user"]),
            env={"TEST_DIR": TESTS} | {name: template(value) for name, value in verifier["env"].items()},
            network=_network_policy(id, verifier if verifier["network_mode"] else environment),
        ),
        workdir_files=Upload.of(os.path.join(given_path, "environment"), ".") if has_loose_files else None,
        about=config["metadata"],
    )


def _user(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def _unsupported_reason(folder: Path, task: TaskDefinition) -> str | None:
    """Return why vmsweep cannot run the task, or None if it can.

    If a task ran without something that it needs, its failure would wrongly be blamed on the model.
    """
    config, environment = task.config, task.config["environment"]
    needs = {
        "several steps": config["steps"],
        "Windows": environment["os"] != "linux",
        "a GPU or TPU": environment["gpus"] or environment["tpu"],
        "MCP servers": environment["mcp_servers"],
        "skills": environment["skills_dir"],
        "an earlier trajectory": (folder / "trajectory.json").exists(),
        "a verifier in a container of its own": config["separate"],
        "hooks that collect files for its verifier": config["verifier"]["collect"],
    }
    if lacking := [what for what, needed in needs.items() if needed]:
        return f"it needs {' and '.join(lacking)}, which vmsweep does not offer"
    return None if task.instruction.strip() else "its instruction.md is empty"


def _network_policy(id: str, section: dict[str, Any]) -> str | None:
    """Return the network policy that a section of a task.toml sets, or None if it allows the public network."""
    if section["network_mode"] == "public":
        return None
    rules: set[tuple[str, int | None]] = set()
    for host in section["allowed_hosts"] or []:
        try:
            parsed = NetworkPolicy.parse(host)
        except InputError:
            parsed = NetworkPolicy()
        if len(parsed.rules) == 1 and not parsed.public:
            rules |= parsed.rules
        else:
            logger.warning(f"The task {id} allows {host!r}, which is not one name or address, so that stays closed.")
    return str(NetworkPolicy(rules=frozenset(rules)))


def _composition(
    id: str, folder: Path, environment: dict[str, Any], row: HarborRow, memory: int | None, force_build: bool
) -> Composition:
    """Describe the task's sandbox: Harbor's service `main`, with the task's compose file on top if it has one."""
    context = folder / "environment"
    env = {name: template(value) for name, value in environment["env"].items()}
    memory = memory or (environment["memory_mb"] or 0) << 20
    document: dict[str, Any] = {
        "services": {"main": _main_service(context, environment, env, memory=memory, force_build=force_build)},
        # This key is dropped once its variables are filled in. It is here so that a variable which the user did not
        # pass is reported before any episode starts.
        "x-needed": [*row.verifier.env.values(), *row.solution.env.values()],
    }
    if (environment["storage_mb"] or 0) > _DEFAULT_DISK_MIB:
        document["x-vmsweep"] = {"disk": f"{environment['storage_mb']}m"}
    overlay = context / "docker-compose.yaml"
    variables = env | _harbor_variables(folder, environment, memory)
    return Composition.of(
        document,
        title=f"The task {id}",
        root=str(folder),
        overlay=str(overlay) if overlay.is_file() else None,
        variables=tuple(variables.items()),
        allowed=_network_policy(id, environment),
    )


def _main_service(
    context: Path, environment: dict[str, Any], env: dict[str, str], memory: int, force_build: bool
) -> dict[str, Any]:
    """Return the Compose service in which the agent works. A `memory` of 0 sets no limit."""
    main: dict[str, Any] = {
        "x-default": True,
        "command": ["sh", "-c", "sleep infinity"],
        "init": True,
        "environment": env,
    }
    if (context / "Dockerfile").is_file() and (force_build or not environment["docker_image"]):
        main["build"] = {"context": literal(str(context))}
    elif environment["docker_image"]:
        main["image"] = literal(environment["docker_image"])
    optional = {"mem_limit": memory, "cpus": environment["cpus"], "working_dir": literal(environment["workdir"] or "")}
    main |= {key: value for key, value in optional.items() if value}
    if check := environment["healthcheck"]:
        times = ("interval", "timeout", "start_period")
        main["healthcheck"] = {name: f"{round(check[f'{name}_sec'] * 1000)}ms" for name in times}
        main["healthcheck"] |= {"test": ["CMD-SHELL", literal(check["command"])], "retries": check["retries"]}
    return main


def _harbor_variables(folder: Path, environment: dict[str, Any], memory: int) -> dict[str, str]:
    """Return the variables that Harbor defines for a task's compose file, with their values in Compose's syntax."""
    variables = {
        "CONTEXT_DIR": str(folder / "environment"),
        "MAIN_IMAGE_NAME": "harbor-main",
        "TEST_DIR": TESTS,
        "PREBUILT_IMAGE_NAME": environment["docker_image"] or "",
        "CPUS": str(environment["cpus"] or 1),
        "MEMORY": f"{(memory >> 20) or _DEFAULT_MEMORY_MIB}M",
    }
    for name, subfolder in [("VERIFIER_LOGS", "verifier"), ("AGENT_LOGS", "agent"), ("ARTIFACTS", "artifacts")]:
        variables[f"ENV_{name}_PATH"] = f"{LOGS}/{subfolder}"
        # This path does not exist on the host, so the guest mounts an empty folder in its place.
        variables[f"HOST_{name}_PATH"] = str(folder / ".no-logs" / subfolder)
    return {name: literal(value) for name, value in variables.items()}
