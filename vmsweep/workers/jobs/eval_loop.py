"""Run the jobs of every cell inside one long-lived Inspect eval, because a process cannot run two evals at once.

Each job becomes a sample of a feed, which is a task that stays open for more samples. When the sample ends, the
job's handler completes its result, and the result goes into the outbox that the driver polls.
"""

import contextlib
import functools
import pickle
import tempfile
from collections.abc import Iterable
from typing import ClassVar

from inspect_ai import Task, TaskSource, enqueue_task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.event import ModelEvent
from inspect_ai.hooks import BeforeModelGenerate, Hooks, SampleEvent, SampleInit, SampleScoring, TaskStart, hooks
from inspect_ai.log import EvalLog, EvalSample, transcript
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from vmsweep.common import secrets
from vmsweep.contracts.board_access import CALL_BOARD
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.events import Event
from vmsweep.records.jobs import EpisodePayload, Job, JobResult, PickledJob
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.context import job_context
from vmsweep.workers.context.activities import ActivityReporter
from vmsweep.workers.context.job_context import JobContext
from vmsweep.workers.context.service_trouble import ServiceTrouble
from vmsweep.workers.jobs import blame, replayed_calls
from vmsweep.workers.jobs.board_client import BoardClient
from vmsweep.workers.jobs.feeds import Feed, OpenSampleSource
from vmsweep.workers.jobs.handlers import HANDLERS
from vmsweep.workers.jobs.model_permits import ModelPermits
from vmsweep.workers.jobs.outbox import Outbox
from vmsweep.workers.replay.replayer import Replayer
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.sandbox.provider import PinnedStack, VmSandbox

UNLIMITED = 100_000  # The driver limits the jobs, so Inspect need not.
RECENT_EVENTS = 100  # A call that has just ended is looked for among this many events.


class EvalLoop(TaskSource):
    """This is the worker's one eval. It is also the source from which Inspect takes that eval's tasks."""

    running: ClassVar["EvalLoop | None"] = None
    """Inspect's hooks belong to the whole process, so they find the loop here."""

    def __init__(self, outbox: Outbox, settings: Settings) -> None:
        self.outbox = outbox
        self.permits = ModelPermits(outbox, settings, self._report_calls)
        self.board_client = BoardClient(outbox)
        self._settings = settings
        self._activities = ActivityReporter()
        # While no task runs, Inspect starts none that is added. So this empty task runs throughout.
        self._keep_alive = OpenSampleSource()
        self._tasks_by_cell: dict[str, Task] = {}
        self._open_feeds: dict[tuple[str, str], Feed] = {}  # The key is a cell and a kind of job.
        self._feeds_by_task_id: dict[str, Feed] = {}
        self._task_ids_by_eval_id: dict[str, str] = {}
        self._started_by_uuid: dict[str, JobContext] = {}  # Inspect's event hook names a sample only by its uuid.

    def take_over_connections(self) -> None:
        """Make every model call in this process ask for a permit, or be replayed. This patches Inspect for good."""
        inspect_private.replace_connections(self.permits.permit, job_context.model_call)
        replayed_calls.install(self.permits.watch)

    async def run(self) -> None:
        """Serve jobs for as long as the process lives."""
        shared_state.current().scheduled = True
        inspect_private.remember_task_packages()
        EvalLoop.running = self
        try:
            with tempfile.TemporaryDirectory(prefix="vmsweep-worker-") as unused_logs:
                await eval_async(
                    self,
                    model="none",
                    log_dir=unused_logs,
                    log_samples=False,
                    log_realtime=False,
                    log_model_api=self._settings.log_model_api,
                    score_display=False,
                    ctl_server=False,
                    fail_on_error=False,
                    max_tasks=UNLIMITED,
                    max_samples=UNLIMITED,
                )
        finally:
            EvalLoop.running = None

    async def submit(self, pickled: PickledJob) -> JobContext | None:
        """Add a job to the eval, and return its context. A result appears in the outbox even if it cannot start."""
        await self._keep_alive.opened.wait()
        try:
            handler = HANDLERS[pickled.kind]
            # The task is loaded first, because the sample may hold objects of modules in the task's own folder.
            if pickled.cell not in self._tasks_by_cell:
                self._tasks_by_cell[pickled.cell] = handler.load(pickled.spec)
            job: Job = pickle.loads(pickled.job)
            sample = await inspect_private.with_media_inline(handler.sample(job))
            sample = sample.model_copy(update={"sandbox": _sandbox_of(job)})
            context = JobContext(job, self._settings, self._replayer_for(job))
            self._feed_for(job, sample).add(context, sample)
            return context
        except Exception as error:
            cause = secrets.redact(f"the worker could not start it: {loading.describe(error)}")
            result = JobResult(pickled.id, "retry", cause)
            # This stops the cell if the cause is a missing key.
            self.permits.check_service(result, ServiceTrouble(), events=[])
            await self.outbox.put(result)
            return None

    def _replayer_for(self, job: Job) -> Replayer | None:
        if not isinstance(job.payload, EpisodePayload):
            return None
        return Replayer(job.id, self.outbox.push, job.payload.recording, job.spec.branch, job.payload.source)

    def activity_changes(self) -> list[Event]:
        return self._activities.changes({each.job.id: each.activity for each in self._started_by_uuid.values()})

    def jobs_with_vm(self) -> frozenset[int]:
        return frozenset(each.job.id for each in self._started_by_uuid.values() if each.tenant.has_had_vm)

    def _feed_for(self, job: Job, sample: Sample) -> Feed:
        """Return a feed that accepts the sample, and start a new one if the cell's current feed does not."""
        key = job.cell, job.payload.kind
        feed = self._open_feeds.get(key)
        if feed and feed.accepts(sample, job.epoch):
            return feed
        if feed:
            feed.close()
        feed = Feed(self._finished)
        task = HANDLERS[job.payload.kind].task(self._tasks_by_cell[job.cell], feed)
        (handle,) = self._keep_alive.context.run(enqueue_task, task)
        self._open_feeds[key] = self._feeds_by_task_id[handle.task_id] = feed
        return feed

    async def _finished(self, context: JobContext, sample: EvalSample | str) -> None:
        """Send a job's result to the driver. In place of a sample, a text says why Inspect gave none."""
        self._started_by_uuid.pop(context.sample_uuid, None)
        job, result = context.job, context.result
        events = [] if isinstance(sample, str) else sample.events
        if result.pull_limit and blame.never_began(sample):
            result.status, result.cause = "retry", "its image could not be pulled"
        elif isinstance(sample, str):
            result.pull_limit = None
            if result.status == "retry":  # Otherwise the job's own code had already put its outcome in the result.
                result.cause = sample
        else:
            result.pull_limit = None
            self._report_remaining_events(context, sample)
            try:
                HANDLERS[job.payload.kind].finish(context, self._tasks_by_cell[job.cell], sample)
            except Exception as error:
                result.status = "error"
                result.cause = f"its sample cannot be written to a log: {loading.describe(error)}"
        if failure := self.permits.check_service(result, context.trouble, events):
            result.status, result.cause = failure
        if context.tenant.moved_for and result.status == "retry":
            result.moved_for = context.tenant.moved_for
            result.blameless = not job.is_reserved
        if result.cause:
            result.cause = secrets.redact(result.cause)
        await self.outbox.put(result)

    def _report_remaining_events(self, context: JobContext, sample: EvalSample) -> None:
        """Send the calls and chat turns that Inspect's hooks, which lag behind, have not delivered yet."""
        if context.event_maker:
            for event in sample.events:
                if isinstance(event, ModelEvent) and not event.pending:
                    self._push_events(context.event_maker.model_call(event))
            self._push_events(context.event_maker.turns(sample.messages))

    def _report_calls(self) -> None:
        """Report the current sample's finished calls to the driver at once, except those already reported."""
        context = job_context.current()
        if context and context.event_maker:
            for event in transcript().history.recent_events(RECENT_EVENTS):
                if isinstance(event, ModelEvent) and not event.pending:
                    self._push_events(context.event_maker.model_call(event))

    def _push_events(self, events: Iterable[Event]) -> None:
        """Queue the events even if the outbox is full. The episode's next model call waits for room instead."""
        for event in events:
            self.outbox.push(event)

    # Inspect calls the methods below, as those of a task source or through the hooks at the end of this file.

    def initial_tasks(self) -> list[Task]:
        return [Task(dataset=self._keep_alive, name="keeper")]

    async def task_complete(self, log: EvalLog) -> None:
        self._task_ids_by_eval_id.pop(log.eval.eval_id, None)
        if feed := self._feeds_by_task_id.pop(log.eval.task_id, None):
            await feed.fail(f"its task ended: {log.error.message if log.error else log.status}")

    def task_started(self, data: TaskStart) -> None:
        self._task_ids_by_eval_id[data.eval_id] = data.spec.task_id

    def sample_started(self, data: SampleInit) -> None:
        """Make the sample's job current. Inspect calls this in the sample's context, before its sandbox starts."""
        feed = self._feeds_by_task_id[self._task_ids_by_eval_id[data.eval_id]]
        context = feed.jobs[str(data.summary.id), data.summary.epoch]
        context.enter(data.sample_id)
        self._started_by_uuid[data.sample_id] = context
        if context.job.payload.runs_agent:
            CALL_BOARD.set(functools.partial(self.board_client.call, context))

    def sample_event(self, data: SampleEvent) -> None:
        context = self._started_by_uuid.get(data.sample_id)
        if context and context.event_maker and isinstance(data.event, ModelEvent):
            self._push_events(context.event_maker.model_call(data.event))

    async def sample_scoring(self, data: SampleScoring) -> None:
        """Take the episode's final files, now that the agent has finished and no scorer has touched the sandbox."""
        context = self._started_by_uuid.get(data.sample_id)
        if context is None:
            return
        context.trouble.agents_outage = context.trouble.outage
        if context.replayer:
            await context.replayer.finish_agent()
        context.activity.enter_stage("grading")
        if context.settings.keep_files and context.job.payload.runs_agent:
            with contextlib.suppress(ProcessLookupError):  # Inspect raises this if the task has no sandbox.
                await sandbox().as_type(VmSandbox).session.keep_final_files()


def _sandbox_of(job: Job) -> SandboxEnvironmentSpec | None:
    """Return the sandbox that the job's sample is to ask Inspect for, if the job needs one."""
    if job.stack is None:
        return None
    config = PinnedStack(vmsweep_stack=job.stack.key, network=job.spec.network, pass_env=job.spec.pass_env)
    return SandboxEnvironmentSpec("vm", config)


@hooks(name="live_events", description="Streams a sweep's chat turns and model calls to its driver.")
class _LiveEvents(Hooks):
    """These hooks pass Inspect's notifications on to the running eval loop."""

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
                await EvalLoop.running.outbox.wait_for_room()
