"""Run a scorer on a stored episode. If the job has a sandbox, the episode's final files are restored into it first."""

import asyncio
import traceback

from inspect_ai.event import ScoreEvent
from inspect_ai.log import EvalError, EvalSample, resolve_sample_attachments, transcript
from inspect_ai.model import get_model
from inspect_ai.scorer import Scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox, span

from vmsweep.inspect_api import full_context, inspect_private, loading
from vmsweep.records.jobs import JobResult, ScorePayload
from vmsweep.records.sandbox.sample_record import sandbox_record
from vmsweep.workers.context import job_context, live_events
from vmsweep.workers.sandbox import final_files
from vmsweep.workers.sandbox.provider import VmSandbox


def solver_for(scorer: Scorer) -> Solver:
    """Return the solver of a score job's own sample. It runs the scorer, and puts the score in the job's result."""

    @solver(name="rescore")
    def rescore() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            context = job_context.current()
            assert context and isinstance(context.job.payload, ScorePayload)
            payload = context.job.payload
            has_sandbox = context.job.stack is not None
            if has_sandbox:
                session = sandbox().as_type(VmSandbox).session
                await final_files.restore(session.vm, payload.final_files, session.record.time_factor)
                session.journal.has_all_setup = False  # The final files mix the set-up's work with the agent's.
            # An asyncio task has a context of its own, in which the episode's store and transcript can be current.
            addition = await asyncio.create_task(_score(scorer, payload, has_sandbox, context.result))
            _put_in_result(addition, context.result)
            return state

        return solve

    return rescore()


async def _score(scorer: Scorer, payload: ScorePayload, has_sandbox: bool, result: JobResult) -> EvalSample:
    """Return a sample that holds only the score, events and usage which are to be added to the episode."""
    episode = inspect_private.unpack(payload.episode)
    name = payload.score_name
    # Inspect resolves a sample only if it has attachments, and ours always has its messages in a pool.
    if not episode.attachments:
        episode = resolve_sample_attachments(episode)
    state, target, usage = inspect_private.enter_sample(episode, payload.episode_model, get_model())
    if not has_sandbox:
        inspect_private.watch_for_sandbox(lambda: setattr(result, "needs_sandbox", True))

    addition = EvalSample(id=episode.id, epoch=episode.epoch, input="", target="")
    earlier_events = len(transcript().events)
    try:
        async with span(name="scorers"), span(name=name, type="scorer"):
            if (score := await scorer(state, target)) is not None:
                addition.scores = {name: score}
                state.scores = (state.scores or {}) | addition.scores  # The sandbox looks here for a failing score.
                inspect_private.record(ScoreEvent(score=score, target=target.target, scorer=name, model_usage=usage))
    except Exception as error:
        message = loading.describe(error).replace("No model specified", "The scorer asks for a model: give --model")
        _fail(addition, message, traceback.format_exc())
    addition.events = list(transcript().events[earlier_events:])
    addition.attachments = dict(transcript().attachments)
    if cause := full_context.invalid_score_cause(addition.events):
        _fail(addition, cause, cause)
    addition.model_usage = usage
    return addition


def _fail(addition: EvalSample, message: str, details: str) -> None:
    addition.scores = None
    addition.error = EvalError(message=message, traceback=details, traceback_ansi=details)


def _put_in_result(addition: EvalSample, result: JobResult) -> None:
    result.tokens_input, result.tokens_output = live_events.tokens(addition.model_usage)
    if not result.needs_sandbox:
        try:
            result.sample = inspect_private.pack(addition)
        except Exception as error:
            result.cause = f"its score cannot be written to a log: {loading.describe(error)}"
        if addition.error:
            result.cause = addition.error.message
    result.status = "done" if result.cause is None else "error"


def finish(result: JobResult, own_sample: EvalSample) -> None:
    """Withdraw the score if the job's sandbox failed, since a scorer may have swallowed that error and given 0."""
    record = sandbox_record(own_sample)
    if result.status == "retry":  # The solver never got as far as the scorer.
        result.cause = own_sample.error.message if own_sample.error else "it did not run"
    elif record and (failure := record.lost or record.broke):
        result.status, result.cause = "retry", f"the sandbox failed while it was scored: {failure}"
        result.sample = None
    elif record and record.cut_off:
        result.status, result.cause = "error", record.cut_off
        result.sample = None
