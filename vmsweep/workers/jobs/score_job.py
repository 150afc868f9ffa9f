"""A score job: run a scorer on a stored episode, with its final files in a fresh sandbox if the job has one."""

import asyncio
import traceback
from dataclasses import dataclass

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.event import ScoreEvent
from inspect_ai.log import EvalError, EvalSample, resolve_sample_attachments, transcript
from inspect_ai.model import get_model
from inspect_ai.scorer import Scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox, span

from vmsweep.common.errors import InputError, is_our_bug
from vmsweep.inspect_api import full_context, inspect_private, loading
from vmsweep.records.jobs import CellSpec, Job, JobResult
from vmsweep.workers.jobs import blame, live_events
from vmsweep.workers.sandbox import final_files
from vmsweep.workers.sandbox.provider import VmSandbox

NAME, PLAYED_BY = "name", "played_by"
"""In the job's metadata: the score's name, and the episode's model."""


@dataclass
class _Scoring:
    job: Job
    found: EvalSample | None = None
    """The score, events and usage that are to be added to the episode."""
    needs_sandbox: bool = False


_scorings: dict[int, _Scoring] = {}


def make_scorer(recipe: CellSpec) -> Scorer:
    model = loading.make_model(recipe)
    try:
        return inspect_private.load_scorer(recipe.task, recipe.params, model)
    except InputError:
        raise
    except Exception as error:
        if is_our_bug(error):
            raise
        raise InputError(f"The scorer {recipe.task} cannot be made: {loading.describe(error)}") from None


def make_task(recipe: CellSpec) -> Task:
    scorer = make_scorer(recipe)

    @solver(name="rescore")
    def rescore() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            scoring = _scorings[int(state.sample_id)]
            if scoring.job.stack:
                session = sandbox().as_type(VmSandbox).session
                await final_files.restore(session.vm, scoring.job.changes, session.record.time_factor)
                session.journal.has_all_setup = False  # the final files mix the set-up's work with the agent's
            # A task of its own has a context of its own, in which the episode's store and transcript are current.
            await asyncio.create_task(_score(scorer, scoring, state.metadata[NAME], state.metadata[PLAYED_BY]))
            return state

        return solve

    return Task([Sample("Score.")], solver=rescore(), model=loading.make_model(recipe), name="score")


async def _score(scorer: Scorer, scoring: _Scoring, name: str, played_by: str) -> None:
    assert scoring.job.episode
    episode = inspect_private.unpack(scoring.job.episode)
    # Inspect resolves a sample only if it has attachments, and ours always has its messages in a pool.
    episode = episode if episode.attachments else resolve_sample_attachments(episode)
    state, target, usage = inspect_private.enter_sample(episode, played_by, get_model())
    if not scoring.job.stack:
        inspect_private.watch_for_sandbox(lambda: setattr(scoring, "needs_sandbox", True))
    found, before = EvalSample(id=episode.id, epoch=episode.epoch, input="", target=""), len(transcript().events)
    try:
        async with span(name="scorers"), span(name=name, type="scorer"):
            if (score := await scorer(state, target)) is not None:
                found.scores = {name: score}
                state.scores = (state.scores or {}) | found.scores  # the sandbox looks here for a failing score
                inspect_private.record(ScoreEvent(score=score, target=target.target, scorer=name, model_usage=usage))
    except Exception as error:
        told = traceback.format_exc()
        message = loading.describe(error).replace("No model specified", "The scorer asks for a model: give --model")
        found.scores, found.error = None, EvalError(message=message, traceback=told, traceback_ansi=told)
    found.events, found.attachments = list(transcript().events[before:]), dict(transcript().attachments)
    if cause := full_context.spoilt_score(found.events):
        found.scores, found.error = None, EvalError(message=cause, traceback=cause, traceback_ansi=cause)
    found.model_usage, scoring.found = usage, found


def expect(job: Job) -> None:
    _scorings[job.id] = _Scoring(job)


def forget(job: int) -> None:
    _scorings.pop(job, None)


def result(job: Job, ran: EvalSample | str) -> JobResult:
    """`ran`: the job's own sample, or why there is none."""
    scoring = _scorings.pop(job.id)
    found, record = scoring.found, None if isinstance(ran, str) else blame.sandbox_record(ran)
    if found is None:
        cause = ran if isinstance(ran, str) else ran.error.message if ran.error else "it did not run"
        return JobResult(job.id, "retry", cause)
    outcome = JobResult(job.id, "done", needs_sandbox=scoring.needs_sandbox)
    outcome.tokens_input, outcome.tokens_output = live_events.tokens(found.model_usage)
    if record and (record.lost or record.broke):  # a scorer may have swallowed that, and given 0
        outcome.status, outcome.cause = (
            "retry",
            f"the sandbox failed while it was scored: {record.lost or record.broke}",
        )
    elif record and record.cut_off:
        outcome.status, outcome.cause = "error", record.cut_off
    elif not scoring.needs_sandbox:
        try:
            outcome.sample = inspect_private.pack(found)
        except Exception as error:
            outcome.cause = f"its score cannot be written to a log: {loading.describe(error)}"
        outcome.cause = found.error.message if found.error else outcome.cause
        outcome.status = "error" if outcome.cause is not None else "done"
    return outcome
