"""From a task's folder to a sample."""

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
from vmsweep.records.sandbox.network import NetworkPolicy
from vmsweep.tasks.harbor.library import Loaded
from vmsweep.tasks.sandbox.uploads import Upload

LOGS = "/logs"
TESTS, SOLUTION = "/tests", "/solution"
_DEFAULT_DISK_MIB = 16 << 10

logger = logging.getLogger(__name__)


class Phase(BaseModel):
    files: Upload | None = None
    seconds: int | None = None
    user: str | None = None
    env: dict[str, str] = {}
    """In Compose's syntax."""
    network: str | None = None
    """None if the task sets no bound."""


class HarborRow(BaseModel):
    """A sample's metadata."""

    unsupported: str | None = None
    agent_seconds: int | None = None
    agent_user: str | None = None
    solution: Phase = Phase()
    """Its network is the agent's too."""
    verifier: Phase = Phase()
    workdir_files: Upload | None = None
    about: dict[str, Any] = {}


def name_of(given: str, task: Loaded) -> str:
    return (
        str(task.config["task"]["name"])
        if task.config["task"]
        else os.path.basename(os.path.abspath(os.path.expanduser(given)))
    )


def sample(id: str, given: str, task: Loaded, memory: int | None, force_build: bool, needs_solution: bool) -> Sample:
    folder, config = Path(given).expanduser().resolve(), task.config
    has_solution = (folder / "solution/solve.sh").is_file()
    if reason := _unsupported(folder, task) or (needs_solution and not has_solution and "it has no solution/solve.sh"):
        return Sample(
            task.instruction or "None.", id=id, metadata=HarborRow(unsupported=reason).model_dump(mode="json")
        )
    agent, verifier, environment = config["agent"], config["verifier"], config["environment"]
    seconds, user = agent["timeout_sec"] and math.ceil(agent["timeout_sec"]), _user(agent["user"])
    # As in Harbor, files that no build and no compose file takes go to the working folder.
    own = os.listdir(folder / "environment") if (folder / "environment").is_dir() else []
    has_loose_files = own and not {"Dockerfile", "docker-compose.yaml"} & set(own)
    row = HarborRow(
        agent_seconds=seconds,
        agent_user=user,
        solution=Phase(
            files=Upload.of(os.path.join(given, "solution"), SOLUTION, scripts=True) if has_solution else None,
            seconds=seconds,
            user=user,
            env={name: template(value) for name, value in config["solution"]["env"].items()},
            network=_network(id, agent if agent["network_mode"] else environment),
        ),
        verifier=Phase(
            files=Upload.of(os.path.join(given, "tests"), TESTS, scripts=True),
            seconds=math.ceil(verifier["timeout_sec"]),
            user=_user(verifier["user"]),
            env={"TEST_DIR": TESTS} | {name: template(value) for name, value in verifier["env"].items()},
            network=_network(id, verifier if verifier["network_mode"] else environment),
        ),
        workdir_files=Upload.of(os.path.join(given, "environment"), ".") if has_loose_files else None,
        about=config["metadata"],
    )
    sandbox = SandboxEnvironmentSpec("vm", _composition(id, folder, environment, row, memory, force_build))
    return Sample(task.instruction, id=id, metadata=row.model_dump(mode="json"), sandbox=sandbox)


def _user(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def _unsupported(folder: Path, task: Loaded) -> str | None:
    """Without one of these, a failure would not be the model's."""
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


def _network(id: str, section: dict[str, Any]) -> str | None:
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
    """Harbor's own service `main`, under the task's compose file if it has one."""
    context = folder / "environment"
    env = {name: template(value) for name, value in environment["env"].items()}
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
    memory = memory or (environment["memory_mb"] or 0) << 20
    given = {"mem_limit": memory, "cpus": environment["cpus"], "working_dir": literal(environment["workdir"] or "")}
    main |= {key: value for key, value in given.items() if value}
    if check := environment["healthcheck"]:
        times = ("interval", "timeout", "start_period")
        main["healthcheck"] = {name: f"{round(check[f'{name}_sec'] * 1000)}ms" for name in times}
        main["healthcheck"] |= {"test": ["CMD-SHELL", literal(check["command"])], "retries": check["retries"]}
    # The last key is dropped once it is filled in. So a variable that was not passed is missed before any episode.
    document: dict[str, Any] = {
        "services": {"main": main},
        "x-needed": [*row.verifier.env.values(), *row.solution.env.values()],
    }
    if (environment["storage_mb"] or 0) > _DEFAULT_DISK_MIB:
        document["x-vmsweep"] = {"disk": f"{environment['storage_mb']}m"}

    variables = {"CONTEXT_DIR": str(context), "MAIN_IMAGE_NAME": "harbor-main", "TEST_DIR": TESTS}
    variables |= {"PREBUILT_IMAGE_NAME": environment["docker_image"] or "", "CPUS": str(environment["cpus"] or 1)}
    variables |= {"MEMORY": f"{(memory >> 20) or 2048}M"}
    for name, part in [("VERIFIER_LOGS", "verifier"), ("AGENT_LOGS", "agent"), ("ARTIFACTS", "artifacts")]:
        # The host's side does not exist, so the guest makes it, empty.
        variables |= {f"ENV_{name}_PATH": f"{LOGS}/{part}", f"HOST_{name}_PATH": str(folder / ".no-logs" / part)}
    overlay = context / "docker-compose.yaml"
    return Composition.of(
        document,
        title=f"The task {id}",
        root=str(folder),
        overlay=str(overlay) if overlay.is_file() else None,
        variables=tuple((env | {name: literal(value) for name, value in variables.items()}).items()),
        allowed=_network(id, environment),
    )
