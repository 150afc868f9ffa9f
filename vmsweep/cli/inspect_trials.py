"""Try each of vmsweep's uses of Inspect's private names, with no VM, Ray or network.

`inspect_api/version_check.py` runs this module as a program in an empty folder. The program writes a JSON file that
maps each feature to its problem, or to null if the feature works.
"""

import asyncio
import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample, read_eval_log, read_eval_log_sample_summaries, transcript
from inspect_ai.model import ModelAPI, ModelOutput, ModelUsage, modelapi
from inspect_ai.scorer import Score, Scorer, Target, accuracy, includes, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import ExecResult, SandboxEnvironment, sandbox, sandboxenv

from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.results.cell_summary import CellSummary
from vmsweep.driver.results.eval_writer import CellLog
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.driver.settings.sweep_settings import Sweep
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.inspect_api.inspect_private import Feature
from vmsweep.records import events
from vmsweep.records.jobs import CellSpec, EpisodePayload, Job, JobResult, PickledJob, ScorePayload, WorkerMessage
from vmsweep.records.model_calls import PermitRelease, PermitRequest
from vmsweep.records.replay.recording import NewLine
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.jobs.eval_loop import EvalLoop
from vmsweep.workers.jobs.outbox import Outbox

JOB_SECONDS = 60
MODEL = "vmsweep_trial/model"
_TASK_FILE = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def trial(question="Say nothing."):
    return Task([Sample(question, id=1, target="yes")], scorer=includes())
"""


class _Broken(Exception):
    """Inspect did not do what vmsweep relies on."""


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


class _FullContext(Exception):
    code = "context_length_exceeded"


@modelapi(name="vmsweep_trial")
class _Service(ModelAPI):
    """This fake model answers "yes", or fails as if its context were full."""

    async def generate(self, input: Any, tools: Any, tool_choice: Any, config: Any) -> ModelOutput:
        if input[-1].text == "Overflow.":
            raise _FullContext
        output = ModelOutput.from_content(self.model_name, "yes")
        output.usage = ModelUsage(input_tokens=2, output_tokens=1, total_tokens=3)
        return output


_was_set_up: list[bool] = []  # `_Sandbox` adds an entry for each command.


@sandboxenv(name="vmsweep_trial")
class _Sandbox(SandboxEnvironment):
    """This fake sandbox runs nothing. At each command, it notes whether Inspect has finished the sample's set-up."""

    @classmethod
    async def sample_init(cls, *_: Any, **__: Any) -> dict[str, SandboxEnvironment]:
        return {"default": cls()}

    @classmethod
    async def sample_cleanup(cls, *_: Any, **__: Any) -> None:
        return None

    async def exec(self, *_: Any, **__: Any) -> ExecResult[str]:
        _was_set_up.append(inspect_private.sandbox_is_set_up(self))
        return ExecResult(True, 0, "", "")

    async def write_file(self, *_: Any, **__: Any) -> None:
        return None

    async def read_file(self, *_: Any, **__: Any) -> Any:
        raise FileNotFoundError


@scorer(metrics=[accuracy()], name="vmsweep_trial")
def _looks_for_a_sandbox() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        sandbox()
        return Score(value=1)

    return score


def _cell() -> Cell:
    Path("trial.py").write_text(_TASK_FILE)
    return make_plan(Sweep(tasks=["trial.py@trial"], models=[MODEL], params={"question": "Say yes."})).cells[0]


def _finished_sample() -> EvalSample:
    output = ModelOutput.from_content(MODEL, "yes")
    return EvalSample(id=1, epoch=1, input="Say yes.", target="yes", output=output, scores={"includes": Score(value=1)})


def _try_reading() -> None:
    read_back = inspect_private.unpack(inspect_private.pack(_finished_sample()))
    _expect(read_back.output.completion == "yes" and read_back.scores, "a stored sample does not read back")


def _try_planning() -> None:
    inputs = [row.sample.input for row in _cell().rows]
    _expect(inputs == ["Say yes."], "a task does not load with its parameters")


def _try_writing() -> None:
    cell = _cell()
    folder = Path("sweep")
    store = AttemptStore(folder)
    attempt = Attempt(
        cell=cell.id,
        sample="1",
        epoch=1,
        number=1,
        kind="episode",
        status="done",
        cause=None,
        final=True,
        has_sample=True,
        node="node",
        time=events.now(),
        tokens_input=2,
        tokens_output=1,
    )
    store.add(attempt, inspect_private.pack(_finished_sample()))
    episodes = CellEpisodes(cell, store, RowFindings(folder, None))
    log = CellLog(folder / "trial.eval", cell, [])
    asyncio.run(log.update(episodes))
    _expect(len(read_eval_log_sample_summaries(log.path)) == 1, "Inspect cannot read the log of a running sweep")
    asyncio.run(log.update(episodes, CellSummary(folder, cell, log.header, episodes, []).finish))
    read_back = read_eval_log(log.path)
    _expect(
        [each.output.completion for each in read_back.samples or []] == ["yes"], "Inspect cannot read a log's samples"
    )
    _expect(read_back.results and read_back.results.scores[0].metrics["accuracy"].value == 1, "a log has wrong metrics")


def _try_sandbox() -> None:
    @solver
    def loses_its_sandbox() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            _expect(inspect_private.sample_state() is state, "a sandbox cannot find its sample's state")
            await sandbox().exec(["true"])
            inspect_private.withdraw_scores(transcript(), "withdrawn")
            return state

        return solve

    task = Task([Sample("x", setup="true")], solver=loses_its_sandbox(), scorer=includes(), sandbox="vmsweep_trial")
    (log,) = inspect_ai.eval(task, model="none", fail_on_error=False, ctl_server=False, log_realtime=False)
    _expect(log.samples, log.error.message if log.error else "an eval has no sample")
    (sample,) = log.samples or []
    error_message = sample.error.message if sample.error else None
    _expect(error_message in (None, "withdrawn"), str(error_message))
    _expect(error_message and not sample.scores, "the scores of a sample whose VM was lost would stand")
    *during_setup, during_solver = _was_set_up
    _expect(
        during_setup and not any(during_setup) and during_solver,
        "the end of a sandbox's set-up cannot be told",
    )


async def _run_jobs(jobs: list[Job]) -> tuple[list[JobResult], list[WorkerMessage]]:
    """Run jobs in turn as a worker does, and grant each permit as the driver does."""
    loop = EvalLoop(Outbox(), Settings())
    results: list[JobResult] = []
    records: list[WorkerMessage] = []
    loop.take_over_connections()
    running = asyncio.ensure_future(loop.run())
    try:
        for job in jobs:
            if isinstance(job.payload, EpisodePayload):  # A later job of one sample resumes the earlier one.
                earlier = {each.id for each in jobs if each.sample is job.sample}
                lines = [each.text for each in records if isinstance(each, NewLine) and each.job in earlier]
                job = replace(job, payload=EpisodePayload(b"".join(lines)))
            pickled = PickledJob(job.id, job.payload.kind, job.cell, job.spec, pickle.dumps(job))
            submitting = asyncio.ensure_future(loop.submit(pickled))
            async with asyncio.timeout(JOB_SECONDS):
                while not results or results[-1].job != job.id:
                    _expect(not running.done(), f"Inspect's eval has ended: {running.done() and running.exception()}")
                    for record in await loop.outbox.take(0.2):
                        records.append(record)
                        if isinstance(record, PermitRequest):
                            loop.permits.answer(record.permit, None)
                        elif isinstance(record, JobResult):
                            results.append(record)
            await submitting
    finally:
        running.cancel()
        await asyncio.wait([running])
    return results, records


def _expect_done(results: list[JobResult]) -> None:
    for result in results:
        _expect(result.status == "done", f"a trial's job failed: {result.cause}")


def _try_episodes() -> None:
    spec = _cell().spec
    samples = [Sample("Say yes.", id=1, target="yes"), Sample("Overflow.", id=2, target="yes")]
    jobs = [
        Job(id=number, cell="cell", spec=spec, sample=sample, epoch=2, stack=None)
        for number, sample in enumerate([*samples, samples[0]])
    ]
    results, records = asyncio.run(_run_jobs(jobs))
    asking_jobs = [each.job for each in records if isinstance(each, PermitRequest)]
    _expect_done(results[:1])
    _expect(len(asking_jobs) >= 2, "a model call does not ask for a permit, so limits and budgets would not hold")
    _expect_done(results)
    _expect(asking_jobs[:2] == [0, 1], "a model call cannot be traced to its episode")
    _expect(results[2].replayed_input == 2 and not asking_jobs[2:], "a recorded reply would be paid for again")
    _expect(all(each.succeeded for each in records if isinstance(each, PermitRelease)), "a model's answers go unseen")
    calls = [each for each in records if isinstance(each, events.Event) and each.type == "llm.call"]
    _expect(calls and calls[0].fields["tokens_input"] == 2, "a model call's tokens are not counted")
    solved, overflowed = (inspect_private.unpack(each.sample or b"") for each in results[:2])
    _expect(solved.epoch == 2 and results[0].scores == {"includes": "C"}, "an episode is scored wrongly")
    _expect(overflowed.limit and overflowed.limit.type == "context", "a full context is not recorded as a limit")


def _try_rescoring() -> None:
    payload = ScorePayload("added", MODEL, inspect_private.pack(_finished_sample()))
    plain = Job(
        id=1,
        cell="plain",
        spec=CellSpec("includes", {}, MODEL),
        sample=Sample("Say yes.", id=1),
        epoch=1,
        stack=None,
        payload=payload,
    )
    looking = replace(plain, id=2, cell="looking", spec=CellSpec("vmsweep_trial", {}, MODEL))
    (scored, looked), _ = asyncio.run(_run_jobs([plain, looking]))
    _expect_done([scored, looked])
    scores = inspect_private.unpack(scored.sample or b"").scores or {}
    _expect("added" in scores and scores["added"].value == "C", "a scorer does not see the stored episode")
    _expect(looked.needs_sandbox, "a scorer's look for a sandbox goes unseen")


_TRIALS: dict[Feature, Callable[[], None]] = {
    "reading": _try_reading,
    "planning": _try_planning,
    "writing": _try_writing,
    "sandbox": _try_sandbox,
    "episodes": _try_episodes,
    "rescoring": _try_rescoring,
}


def _problem(trial: Callable[[], None]) -> str | None:
    """Run a trial, and return what went wrong, or None if it passed."""
    try:
        trial()
    except _Broken as error:
        return str(error)
    except Exception as error:
        return loading.describe(error)
    return None


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps({feature: _problem(trial) for feature, trial in _TRIALS.items()}))
