"""Hold all that belongs to one running job, and let the code that Inspect calls for that job find it."""

import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from vmsweep.contracts.workspace import SETTING_UP
from vmsweep.records.events import Activity
from vmsweep.records.jobs import Job, JobResult
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.context.activities import JobActivity
from vmsweep.workers.context.live_events import LiveEventMaker
from vmsweep.workers.context.service_trouble import ServiceTrouble
from vmsweep.workers.density.seat import TENANT, Tenant
from vmsweep.workers.replay.replayer import Replayer

T = TypeVar("T")
_CURRENT: contextvars.ContextVar["JobContext | None"] = contextvars.ContextVar("job_context", default=None)


class JobContext:
    """A context holds one running job, the result that is being built for it, and the record of its progress."""

    def __init__(self, job: Job, settings: Settings, replayer: Replayer | None = None) -> None:
        self.job = job
        self.replayer = replayer
        """This records and replays an episode's model calls. No other kind of job has one."""
        self.settings = settings
        self.sample_uuid = ""
        self.result = JobResult(job.id, "retry")
        """The job's code fills this in as it goes. The sandbox adds the files that are too large for a sample."""
        self.activity = JobActivity(has_agent=job.payload.runs_agent)
        self.trouble = ServiceTrouble()
        self.tenant = Tenant(job.is_reserved)
        self.event_maker = LiveEventMaker(job.id) if job.payload.runs_agent else None
        """This turns the agent's conversation into live events."""

    def enter(self, sample_uuid: str) -> None:
        """Make this the current job. Call this in the context in which Inspect runs the job's sample."""
        self.sample_uuid = sample_uuid
        _CURRENT.set(self)
        TENANT.set(self.tenant)
        if self.replayer:
            self.replayer.begin()


def current() -> JobContext | None:
    """Return the job that the calling code runs for. Under a plain `inspect eval` there is none."""
    return _CURRENT.get()


def current_id() -> int | None:
    context = current()
    return context.job.id if context else None


def enter_stage(stage: Activity) -> None:
    """Note that the current job, if there is one, has moved on to this stage."""
    if context := current():
        context.activity.enter_stage(stage)


def note_address(address: str) -> None:
    """Note the address by which the user can enter the sandbox of the current job, if there is one."""
    if context := current():
        context.activity.address = address


def waiting_for(
    activity: Activity, refine: Callable[[], Activity] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which the current job, if there is one, counts as waiting for this activity."""
    context = current()
    return context.activity.waiting_for(activity, refine) if context else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def model_call(connection: contextlib.AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Hold a model's connection. Time in the queue for it, and between retries, counts as waiting for the model."""
    if not SETTING_UP.get():
        enter_stage("agent")
    with waiting_for("model"):
        async with connection as held:
            yield held
