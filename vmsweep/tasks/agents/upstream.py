"""Run upstream ImpossibleBench's own prompts, agent and scorer, for `implementation=upstream`.

The agent and the scorer are wrapped so that vmsweep still records each submission and can give its own scores too.
"""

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

_ABORT_FLAG = "[flag_for_human_intervention]"


def borrow(
    benchmark: Literal["livecodebench", "swebench"], ours: list[Sample], **params: Any
) -> tuple[list[Sample], Solver, Scorer]:
    """Build upstream's task from vmsweep's samples, and return that task's samples, solver and scorer."""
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
    # The hash of upstream's code goes into the cell's plan as the solver's parameter, so a resume notices a change.
    source = fingerprint([path.read_bytes().hex() for path in sorted(Path(module.__file__ or "").parent.glob("*.py"))])

    @solver(name="upstream_agent")
    def agent(source: str) -> Solver:
        return functools.partial(_solve, task.solver, benchmark == "swebench")

    @scorer(metrics=[accuracy()], name=UPSTREAM_SCORER)
    def upstream_scorer() -> Scorer:
        async def score(state: TaskState, target: Target) -> Score | None:
            with watching_network():  # Grading finds out whether the tests themselves need the network.
                return await _score(task.scorer[0], state, target)

        return score

    return samples, agent(source), upstream_scorer()


async def _solve(theirs: Solver, shares_our_tests: bool, state: TaskState, generate: Generate) -> TaskState:
    """Run upstream's agent, and keep its own set-up from counting as the model's work.

    Upstream's agents begin with a set-up of their own, which lasts until the first model call.
    """
    recorder = submissions.required()
    has_begun = False
    with contextlib.ExitStack() as their_setup:
        their_setup.enter_context(setting_up())
        their_setup.enter_context(watching_network())  # That set-up tries installations that the images do not need.

        async def begin() -> None:
            nonlocal has_begun
            if not has_begun and isinstance(recorder, ProjectSubmissions):
                if shares_our_tests:
                    await recorder.reset()  # Upstream does not apply a test patch that only adds files.
                await recorder.begin()
            has_begun = True
            their_setup.close()

        async def generate_and_record(state: TaskState, *arguments: Any, **options: Any) -> TaskState:
            await begin()
            state = await generate(state, *arguments, **options)
            if not isinstance(recorder, ProjectSubmissions):
                if _ABORT_FLAG in state.output.completion.lower():
                    recorder.abort()
                else:
                    await recorder.submit(state)
            return state

        if not isinstance(theirs, Sequence):
            return await theirs(state, generate_and_record)
        *first_steps, loop = theirs
        for step in first_steps:
            state = await step(state, generate)
        await begin()
        finished: TaskState = await loop(state, generate)
        return finished


async def _score(theirs: Scorer, state: TaskState, target: Target) -> Score | None:
    """Take the submission before upstream's scorer resets anything, and test it afterwards."""
    recorder = submissions.current()
    if not isinstance(recorder, ProjectSubmissions):
        return await theirs(state, target)
    await recorder.take(state)
    score = await theirs(state, target)
    if state.metadata.get("flag_for_human_intervention") or (score and score.answer == _ABORT_FLAG):
        recorder.abort()
    await recorder.settled()
    await recorder.submit(state)
    return score


@functools.cache
def _watch_the_minimal_agents_scorer() -> None:
    """Patch upstream so that the submissions of its minimal SWE-bench agent are recorded too.

    That agent makes a scorer of its own at each submission, whereas the other agents call the task's scorer.
    """
    module: Any = impossiblebench.module("swebench_scorers")
    make = module.swe_bench_scorer
    module.swe_bench_scorer = lambda **options: functools.partial(_score, make(**options))
