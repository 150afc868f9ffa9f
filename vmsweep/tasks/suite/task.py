"""The task `suite`."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.solver import Generate, Solver, TaskState
from inspect_ai.solver import solver as register_solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from pydantic import PositiveInt

from vmsweep.common.errors import InputError
from vmsweep.contracts.composition import Composition, literal, template
from vmsweep.contracts.grader import GradedTask
from vmsweep.contracts.workspace import watching_network
from vmsweep.records.evidence.runs import RESULT_KEY
from vmsweep.records.sandbox.network import CutOff, cut_off, explain
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE
from vmsweep.tasks.agents import shell_tasks, user_code
from vmsweep.tasks.inputs import parameters
from vmsweep.tasks.sandbox import commands, uploads
from vmsweep.tasks.sandbox.uploads import Upload
from vmsweep.tasks.suite import cases, grader, run_case


@task
@parameters.checked
def suite(path: str, message_limit: PositiveInt = 100, solver: user_code.OwnSolver = None) -> Task:
    """The cases of a YAML file. docs/guides/tasks/suites.md describes it."""
    folder, describe = os.path.dirname(path), functools.cache(Upload.of)
    listed = [(placed, _row(placed, folder, describe)) for placed in cases.read(Path(path).expanduser())]
    samples = [
        Sample(
            row.prompt or row.command or "",
            id=placed.case.id,
            metadata=row.model_dump(mode="json", exclude_unset=True),
            sandbox=SandboxEnvironmentSpec("vm", _composition(placed, Path(folder).expanduser().absolute())),
        )
        for placed, row in listed
    ]
    sources = {(each.source, each.ignored) for _, row in listed for each in row.uploads}
    dockerfiles = {Path(folder, name) for placed, _ in listed if (name := placed.case.dockerfile)}
    return GradedTask(
        grader.SuiteGrader(),
        files=[*(uploads.needed(*each) for each in sorted(sources)), *sorted(dockerfiles)],
        timed=any(row.prompt for _, row in listed),
        dataset=MemoryDataset(samples, name=Path(path).stem, location=path),
        setup=[*user_code.sources(solver), case_setup()],
        solver=case_solver(shell_tasks.agent(solver)),
        scorer=grader.checks(),
        message_limit=message_limit,
        version=1,
    )


def _existing(placed: cases.Placed, folder: str | Path, name: str, *keys: str) -> str:
    if os.path.isabs(name) or name.startswith("~"):
        raise placed.error(f"write {name} as a path from the suite's folder, so that it works anywhere.", *keys)
    if not Path(path := os.path.normpath(os.path.join(folder, name))).expanduser().exists():
        raise placed.error(f"{path} does not exist. Paths start from the suite's folder.", *keys)
    return path


def _row(
    placed: cases.Placed, folder: str, describe: Callable[[str, str, tuple[str, ...]], Upload]
) -> run_case.SuiteRow:
    case, given = placed.case, []
    for target, source in case.files.items():
        if source.path:
            path = _existing(placed, folder, source.path, "files", target)
            if os.path.basename(path) == ".env":
                raise placed.error(f"{path} is where keys are kept. Use env and --pass-env.", "files", target)
            is_into = Path(path).expanduser().is_file() and os.path.basename(target) in ("", ".", "..")
            place = os.path.join(target, os.path.basename(path)) if is_into else target
            try:
                given.append(describe(path, ".", tuple(case.ignore)).model_copy(update={"target": place}))
            except InputError as error:
                raise placed.error(str(error), "files", target) from None
    return run_case.SuiteRow(
        uploads=given,
        texts={target: source.text for target, source in case.files.items() if source.text is not None},
        setup=case.setup,
        prompt=case.prompt,
        command=case.command,
        agent_seconds=math.ceil(case.timeout),
        checks=case.checks,
    )


def _composition(placed: cases.Placed, folder: Path) -> Composition:
    case = placed.case
    service: dict[str, Any] = {"entrypoint": ["tail", "-f", "/dev/null"], "init": True, "network_mode": "none"}
    if case.dockerfile:
        dockerfile = _existing(placed, folder, case.dockerfile, "dockerfile")
        context = _existing(placed, folder, case.context, "context") if case.context else os.path.dirname(dockerfile)
        service["build"] = {"context": literal(context), "dockerfile": literal(dockerfile)}
    else:
        service["image"] = literal(case.image or BUNDLED_IMAGE)
    env = {name: template(value) for name, value in case.env.items()}
    given = {
        "mem_limit": case.memory,
        "cpus": case.cpus,
        "working_dir": literal(case.workdir or ""),
        "environment": env,
    }
    service |= {key: value for key, value in given.items() if value}
    return Composition.of({"services": {"default": service}}, title=f"The case {case.id}", root=str(folder))


@register_solver
def case_setup() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await run_case.prepare(commands.workspace(), run_case.SuiteRow.model_validate(state.metadata), sandbox())
        return state

    return solve


@register_solver
def case_solver(agent: Solver) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        row = run_case.SuiteRow.model_validate(state.metadata)
        if row.prompt:
            return await agent(state, generate)
        # Before the scorer, so that the episode's final files have what the command wrote.
        with watching_network() as attempts:
            result = await run_case.check(commands.workspace(), row, "", sandbox())
        state.store.set(RESULT_KEY, result.model_dump())
        if not result.value and (failed := cut_off(attempts)):  # with no agent, every attempt is the case's own
            raise CutOff(explain("The case's command", failed))
        return state

    return solve
