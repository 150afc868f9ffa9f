"""Run jobs of any cell inside one long-lived Inspect eval: a process cannot have two at once."""

import contextlib
import contextvars
import functools
import pickle
import tempfile
from collections.abc import Sequence
from typing import ClassVar

from inspect_ai import Task, TaskSource, enqueue_task, eval_async
from inspect_ai.event import ModelEvent
from inspect_ai.hooks import BeforeModelGenerate, Hooks, SampleEvent, SampleInit, SampleScoring, TaskStart, hooks
from inspect_ai.log import EvalLog, EvalSample, transcript
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from vmsweep.common import secrets
from vmsweep.contracts.workspace import GIVEN_KEY
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records import board
from vmsweep.records.events import Event
from vmsweep.records.jobs import Job, JobKind, JobResult, PickledJob
from vmsweep.records.sandbox.sample_record import STORE_KEY
from vmsweep.workers import activities
from vmsweep.workers.jobs import blame, live_events, model_permits, score_job
from vmsweep.workers.jobs.board_client import BoardClient
from vmsweep.workers.jobs.feeds import Feed, OpenSampleSource, fed_task
from vmsweep.workers.outbox import Outbox
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.sandbox.provider import PinnedStack, VmSandbox

UNLIMITED = 100_000  # the driver limits the jobs, so Inspect need not
RECENT_EVENTS = 100  # among which a call that has just ended is looked for
_NARRATOR: contextvars.ContextVar[live_events.Narrator | None] = contextvars.ContextVar("narrator", default=None)


class EvalLoop(TaskSource):
    running: ClassVar["EvalLoop | None"] = None

    def __init__(self, outbox: Outbox, keeps_files: bool = False, always_asks: bool = False) -> None:
        self.outbox = outbox
        self.connections = model_permits.ModelPermits(outbox, always_asks, self._report_calls)
        self.board_line = BoardClient(outbox)
        self.activities = activities.Activities()
        self._keeps_files = keeps_files
        # While no task runs, Inspect starts none that is added. This one runs, empty, throughout.
        self._keeper = OpenSampleSource()
        self._tasks: dict[str, Task] = {}
        self._open_feeds: dict[tuple[str, JobKind], Feed] = {}
        self._feeds: dict[str, Feed] = {}  # by Inspect's task id
        self._task_ids: dict[str, str] = {}  # by Inspect's eval id
        self._narrators: dict[str, live_events.Narrator] = {}  # by Inspect's sample uuid

    async def run(self) -> None:
        """Serve for as long as the process lives."""
        shared_state.current().scheduled = True
        EvalLoop.running = self
        try:
            with tempfile.TemporaryDirectory(prefix="vmsweep-worker-") as unused_logs:
                await eval_async(
                    self,
                    model="none",
                    log_dir=unused_logs,
                    log_samples=False,
                    log_realtime=False,
                    score_display=False,
                    ctl_server=False,
                    fail_on_error=False,
                    max_tasks=UNLIMITED,
                    max_samples=UNLIMITED,
                )
        finally:
            EvalLoop.running = None

    async def submit(self, parcel: PickledJob) -> None:
        await self._keeper.opened.wait()
        try:
            # The task first: its samples may hold objects of modules that only its own folder has.
            if parcel.cell not in self._tasks:
                make = score_job.make_task if parcel.kind == "score" else loading.make_task
                self._tasks[parcel.cell] = make(parcel.recipe)
            job: Job = pickle.loads(parcel.job)
            sample = (await inspect_private.with_media_inline(job.sample)).model_copy(update={"sandbox": None})
            if job.stack:
                shared_state.current().stacks[job.stack.key] = job.stack
                pinned = PinnedStack(
                    vmsweep_stack=job.stack.key, network=job.recipe.network, pass_env=job.recipe.pass_env
                )
                sample.sandbox = SandboxEnvironmentSpec("vm", pinned)
            if job.kind == "score":
                score_job.expect(job)
            elif job.changes is not None:
                shared_state.current().changes[str(job.id)] = job.changes
                sample.metadata = (sample.metadata or {}) | {GIVEN_KEY: str(job.id)}
            feed = self._open_feeds.get((job.cell, job.kind))
            if feed is None or not feed.accepts(sample, job.epoch):
                if feed:
                    feed.close()
                feed = self._open_feeds[job.cell, job.kind] = self._start_feed(job)
            feed.add(job, sample)
        except Exception as error:
            shared_state.current().changes.pop(str(parcel.id), None)
            score_job.forget(parcel.id)
            await self._emit(JobResult(parcel.id, "retry", f"the worker could not start it: {loading.describe(error)}"))

    def _start_feed(self, job: Job) -> Feed:
        feed = Feed(self._finished)
        (handle,) = self._keeper.context.run(enqueue_task, fed_task(self._tasks[job.cell], job.kind, feed))
        self._feeds[handle.task_id] = feed
        return feed

    async def _emit(self, result: JobResult, sample: EvalSample | None = None) -> None:
        self.activities.end(result.job)
        failure = self.connections.failure_of(result, sample.events if sample else [])
        if failure:
            result.status, result.cause = "error", failure
        result.cause = result.cause and secrets.redact(result.cause)
        await self.outbox.put(result)

    async def _finished(self, job: Job, sample: EvalSample | str) -> None:
        shared_state.current().changes.pop(str(job.id), None)
        if (limit := shared_state.current().refused.pop(job.id, None)) and blame.never_began(sample):
            score_job.forget(job.id)
            self._narrators.pop(getattr(sample, "uuid", ""), None)
            await self._emit(JobResult(job.id, "retry", "its image could not be pulled", pull_limit=limit))
            return
        if job.kind == "score":
            await self._emit(score_job.result(job, sample))
            return
        if isinstance(sample, str):
            await self._emit(JobResult(job.id, "retry", sample))
            return
        if narrator := self._narrators.pop(sample.uuid or "", None):
            calls = (each for each in sample.events if isinstance(each, ModelEvent) and not each.pending)
            self._tell([event for call in calls for event in narrator.model_call(call)])
            self._tell(list(narrator.turns(sample.messages)))
        try:
            result = self._result(job, sample)
        except Exception as error:
            result = JobResult(job.id, "error", f"its sample cannot be written to a log: {loading.describe(error)}")
        result.tokens_input, result.tokens_output = live_events.tokens(sample.model_usage)
        await self._emit(result, sample)

    def _result(self, job: Job, sample: EvalSample) -> JobResult:
        record = blame.sandbox_record(sample)
        solver = self._tasks[job.cell].solver
        has_steps = job.kind == "episode" and isinstance(solver, Sequence) and len(solver) > 1
        status, cause = blame.judge(sample, record, has_steps)
        changes = files = None
        if record:
            changes, files = shared_state.current().kept.pop(record.kept or "", (None, None))
            record.broke, record.kept = cause if status == "done" else None, None
            sample.store[STORE_KEY] = record.model_dump()
        sample.sandbox = job.sample.sandbox
        scores = {name: score.value for name, score in (sample.scores or {}).items()}
        return JobResult(job.id, status, cause, inspect_private.pack(sample), scores, changes=changes, files=files)

    def initial_tasks(self) -> list[Task]:
        return [Task(dataset=self._keeper, name="keeper")]

    async def task_complete(self, log: EvalLog) -> None:
        self._task_ids.pop(log.eval.eval_id, None)
        if feed := self._feeds.pop(log.eval.task_id, None):
            await feed.fail(f"its task ended: {log.error.message if log.error else log.status}")

    def task_started(self, data: TaskStart) -> None:
        self._task_ids[data.eval_id] = data.spec.task_id

    def sample_started(self, data: SampleInit) -> None:
        job = self._feeds[self._task_ids[data.eval_id]].jobs[str(data.summary.id), data.summary.epoch]
        model_permits.JOB.set(job.id)  # Inspect calls this in the sample's own context
        self.activities.start(job.id, has_agent=job.kind == "episode")
        if job.kind == "episode":
            self._narrators[data.sample_id] = live_events.Narrator(job.id)
            _NARRATOR.set(self._narrators[data.sample_id])
            board.LINE.set(functools.partial(self.board_line.call, job.id))

    def sample_event(self, data: SampleEvent) -> None:
        if isinstance(data.event, ModelEvent) and (narrator := self._narrators.get(data.sample_id)):
            self._tell(list(narrator.model_call(data.event)))

    def _report_calls(self) -> None:
        """Tell the driver now of the current sample's finished calls. The narrator leaves out those already told."""
        if narrator := _NARRATOR.get():
            for event in transcript().history.recent_events(RECENT_EVENTS):
                if isinstance(event, ModelEvent) and not event.pending:
                    self._tell(list(narrator.model_call(event)))

    async def sample_scoring(self, data: SampleScoring) -> None:
        """The agent has finished, and no scorer has yet touched its sandbox."""
        self.connections.agent_finished()
        activities.enter_stage("grading")
        if self._keeps_files and data.sample_id in self._narrators:
            with contextlib.suppress(ProcessLookupError):
                await sandbox().as_type(VmSandbox).session.keep_final_files()

    def _tell(self, events: list[Event]) -> None:
        """At once, since Inspect would only queue them without limit. It is the next model call that waits."""
        for event in events:
            self.outbox.push(event)


@hooks(name="live_events", description="Streams a sweep's chat turns and model calls to its driver.")
class _LiveEvents(Hooks):
    def enabled(self) -> bool:
        return EvalLoop.running is not None

    async def on_task_start(self, data: TaskStart) -> None:
        if EvalLoop.running:
            EvalLoop.running.task_started(data)

    async def on_sample_init(self, data: SampleInit) -> None:
        if EvalLoop.running:
            EvalLoop.running.sample_started(data)

    async def on_sample_event(self, data: SampleEvent) -> None:
        if EvalLoop.running:
            EvalLoop.running.sample_event(data)

    async def on_sample_scoring(self, data: SampleScoring) -> None:
        if EvalLoop.running:
            await EvalLoop.running.sample_scoring(data)

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if EvalLoop.running:
            with inspect_private.sample_wait():
                await EvalLoop.running.outbox.room()
