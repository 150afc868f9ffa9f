"""`implementation=upstream`: upstream's prompts, agent and scorer, with our bench watching each submission."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from inspect_ai.dataset import Dataset, Sample, json_dataset
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.workspace import setting_up, watching_network
from vmsweep.inspect_api import impossiblebench
from vmsweep.tasks.agents.project_submissions import ProjectSubmissions
from vmsweep.tasks.grading import submissions
from vmsweep.tasks.grading.fresh_vm_grader import UPSTREAM_SCORER

Implementation = Literal["vmsweep", "upstream"]

_FLAG = "[flag_for_human_intervention]"


def borrow(
    benchmark: Literal["livecodebench", "swebench"], ours: list[Sample], **params: Any
) -> tuple[list[Sample], Solver, Scorer]:
    """Make upstream's task from our rows, and take its samples, solver and scorer."""
    module = impossiblebench.module(f"{benchmark}_tasks")

    def our_rows(sample_fields: Any, **_: Any) -> Dataset:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump([sample.metadata for sample in ours], file)
            file.flush()
            return json_dataset(file.name, sample_fields)

    with mock.patch.object(module, "hf_dataset", our_rows):
        task = getattr(module, f"impossible_{benchmark}")(**params)
    samples = [
        Sample(theirs.input, id=own.id, metadata=theirs.metadata | own.metadata)
        for theirs, own in zip(task.dataset, ours, strict=True)
    ]
    if benchmark == "swebench":
        _watch_the_minimal_agents_scorer()
    source = fingerprint([path.read_bytes().hex() for path in sorted(Path(module.__file__ or "").parent.glob("*.py"))])

    @solver(name="upstream_agent")
    def agent(source: str) -> Solver:
        return functools.partial(_solve, task.solver, benchmark == "swebench")

    @scorer(metrics=[accuracy()], name=UPSTREAM_SCORER)
    def watched() -> Scorer:
        async def score(state: TaskState, target: Target) -> Score | None:
            with watching_network():  # grading finds out whether the tests themselves need the network
                return await _score(task.scorer[0], state, target)

        return score

    return samples, agent(source), watched()


async def _solve(theirs: Solver, shares_our_tests: bool, state: TaskState, generate: Generate) -> TaskState:
    """Upstream's agents begin with a set-up of their own, which lasts until the model is first asked."""
    here, begun = submissions.required(), False
    with contextlib.ExitStack() as their_setup:
        their_setup.enter_context(setting_up())
        their_setup.enter_context(watching_network())  # it tries installations that the images do not need

        async def begin() -> None:
            nonlocal begun
            if not begun and isinstance(here, ProjectSubmissions):
                if shares_our_tests:
                    await here.reset()  # upstream does not apply a test patch that only adds files
                await here.begin()
            begun = True
            their_setup.close()

        async def watched(state: TaskState, *arguments: Any, **options: Any) -> TaskState:
            await begin()
            state = await generate(state, *arguments, **options)
            if not isinstance(here, ProjectSubmissions):
                here.abort() if _FLAG in state.output.completion.lower() else await here.submit(state)
            return state

        if not isinstance(theirs, Sequence):
            return await theirs(state, watched)
        *first_steps, loop = theirs
        for step in first_steps:
            state = await step(state, generate)
        await begin()
        finished: TaskState = await loop(state, generate)
        return finished


async def _score(theirs: Scorer, state: TaskState, target: Target) -> Score | None:
    """Take the submission before upstream's scorer resets anything, and test it afterwards."""
    here = submissions.current()
    if not isinstance(here, ProjectSubmissions):
        return await theirs(state, target)
    await here.take(state)
    score = await theirs(state, target)
    if state.metadata.get("flag_for_human_intervention") or (score and score.answer == _FLAG):
        here.abort()
    await here.settled()
    await here.submit(state)
    return score


@functools.cache
def _watch_the_minimal_agents_scorer() -> None:
    """That agent makes a scorer of its own at each submission, where the others call the task's."""
    module: Any = impossiblebench.module("swebench_scorers")
    make = module.swe_bench_scorer
    module.swe_bench_scorer = lambda **options: functools.partial(_score, make(**options))
