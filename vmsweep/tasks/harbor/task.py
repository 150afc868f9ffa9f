"""Define the task `harbor`, with its set-up step and its dummy agent."""

import fnmatch
from collections import Counter
from pathlib import Path
from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset
from inspect_ai.log import transcript
from inspect_ai.solver import Generate, Solver, TaskState
from inspect_ai.solver import solver as register_solver
from pydantic import PositiveInt

from vmsweep.common.errors import InputError, MissingInput, unknown
from vmsweep.common.user_input import sizes
from vmsweep.contracts.benchmark import Benchmark
from vmsweep.contracts.grader import GradedTask
from vmsweep.tasks.agents import shell_tasks, standard_agents, user_code
from vmsweep.tasks.harbor import grader, preparation, rows, steps, verifier
from vmsweep.tasks.harbor.grader import HarborGrader
from vmsweep.tasks.harbor.reading import library, samples, sources
from vmsweep.tasks.inputs import parameters
from vmsweep.tasks.sandbox import commands, uploads

_TasksById = dict[str, tuple[str, library.TaskDefinition]]
"""This maps a sample's id to its task's folder and definition."""


@task
@parameters.checked
def harbor(
    path: str | None = None,
    dataset: str | None = None,
    registry: str | None = None,
    exclude: str | list[str] | None = None,
    force_build: bool = False,
    memory: str | None = None,
    message_limit: PositiveInt = 1000,
    solver: user_code.OwnSolver = None,
    dummy: standard_agents.Dummy | None = None,
    solver_args: dict[str, Any] | None = None,
) -> Task:
    """Run Harbor tasks, such as Terminal-Bench. docs/guides/tasks/harbor.md describes the parameters."""
    user_code.check_arguments(solver, solver_args)
    listings = []
    if path is not None:
        parameters.refuse_together("path", dataset=dataset, registry=registry)
        folders = sources.in_folder(path)
    elif dataset:
        folders, listing = sources.in_registry(dataset, registry)
        listings.append(listing)
    else:
        raise MissingInput(
            "harbor needs a folder of tasks, or with -T dataset=NAME a registered set.", ["-T", "path=DIR"]
        )
    if dummy:
        parameters.refuse_together("dummy", solver=solver)
    memory_bytes = sizes.parse(memory, "memory") if memory else None
    definitions, definitions_file = sources.read_tasks(folders)
    chosen = _without_excluded(exclude, _by_id(folders, definitions))
    made = [
        samples.sample(
            id, folder, definition, memory=memory_bytes, force_build=force_build, needs_solution=dummy == "oracle"
        )
        for id, (folder, definition) in chosen.items()
    ]
    vms = 2 if any(sample.sandbox and sample.sandbox.config.second_vms for sample in made) else 1
    return GradedTask(
        grader.HarborGrader(),
        vms=vms,
        check_vms=vms,
        files=[*listings, definitions_file, *map(uploads.needed, folders)],
        timed=True,
        dataset=MemoryDataset(made, name=dataset or Path(path or "").name or "harbor", location=dataset or path),
        setup=[*user_code.source_hash_steps(solver), harbor_setup()],
        solver=steps.for_each_step(harbor_dummy(dummy) if dummy else shell_tasks.agent(solver, solver_args)),
        scorer=[grader.reward(), grader.planted()],
        message_limit=message_limit,
        version=1,
    )


def _by_id(folders: list[str], definitions: list[library.TaskDefinition]) -> _TasksById:
    """Give each task a unique id. Some registered sets repeat a name, so the second such task becomes `NAME#2`."""
    tasks = {}
    seen = Counter[str]()
    for folder, definition in zip(folders, definitions, strict=True):
        name = samples.task_name(folder, definition)
        seen[name] += 1
        id = name if seen[name] == 1 else f"{name}#{seen[name]}"
        tasks[id] = folder, definition
    return tasks


def _without_excluded(exclude: str | list[str] | None, tasks: _TasksById) -> _TasksById:
    """Drop the tasks whose ids match the glob patterns in `exclude`. Each pattern must match some task."""
    left_out: set[str] = set()
    patterns = [exclude] if isinstance(exclude, str) else exclude
    for pattern in patterns or []:
        if not (matching := fnmatch.filter(tasks, pattern)):
            raise unknown("task to exclude:", pattern, tasks)
        left_out.update(matching)
    if len(left_out) == len(tasks):
        raise InputError("The parameter exclude leaves no task.", about="exclude")
    return {id: each for id, each in tasks.items() if id not in left_out}


@register_solver
def harbor_setup() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await preparation.prepare(commands.workspace(), rows.HarborRow.model_validate(state.metadata))
        return state

    return solve


@register_solver
def harbor_dummy(kind: standard_agents.Dummy) -> Solver:
    """Stand in for an agent without calling a model. `oracle` runs the task's solution; `nochange` does nothing."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        if kind == "oracle":
            run = await verifier.solve(commands.workspace(), steps.current(state))
            transcript().info(run.model_dump(exclude_defaults=True), source="solution")
        return state

    return solve


BENCHMARK = Benchmark(
    name="harbor",
    task=harbor,
    grader=HarborGrader,
    stand_in_parameters=("dummy",),
    invalid_as_zero_name="leaderboard's figure",
)
