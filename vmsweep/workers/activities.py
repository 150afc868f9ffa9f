"""Keep track of what each running job is doing, so that a user can tell a slow episode from a hung one."""

import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from vmsweep.contracts.workspace import SETTING_UP
from vmsweep.records.events import Activity, Event

REPORT_SECONDS = 1
T = TypeVar("T")
_CURRENT: contextvars.ContextVar["JobActivity | None"] = contextvars.ContextVar("activity", default=None)


@dataclass(eq=False)
class _Span:
    activity: Activity
    began: float = field(default_factory=time.monotonic)
    refine: Callable[[], Activity] | None = None
    """Names the activity anew at each report, for work that moves on without the job being told."""


class JobActivity:
    """One job's stage, and the calls that it is waiting for within that stage."""

    def __init__(self, has_agent: bool) -> None:
        self._stage = _Span("set-up" if has_agent else "grading")
        self._calls: list[_Span] = []

    def enter_stage(self, stage: Activity) -> None:
        if self._stage.activity not in (stage, "grading"):
            self._stage = _Span(stage)

    @contextlib.contextmanager
    def waiting_for(self, call: _Span) -> Iterator[None]:
        self._calls.append(call)
        try:
            yield
        finally:
            self._calls.remove(call)
            if self._stage.activity != "grading" and (call.activity == "VM" or self._stage.activity == "agent"):
                self._stage.began = time.monotonic()  # the time that the call took is not the stage's own

    def now(self) -> tuple[Activity, float]:
        """Return the activity and when it began. Of several calls at once, the oldest is the one that may be stuck."""
        for call in self._calls:
            if call.refine and (activity := call.refine()) != call.activity:
                call.activity, call.began = activity, time.monotonic()
            if self._stage.activity == "agent" or call.activity in ("image", "VM"):
                return call.activity, call.began
        return self._stage.activity, self._stage.began


def enter_stage(stage: Activity) -> None:
    """Note that the current job has moved on. Outside a sweep's worker there is no job, and this does nothing."""
    if job := _CURRENT.get():
        job.enter_stage(stage)


def waiting_for(
    activity: Activity, refine: Callable[[], Activity] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the current job, if there is one, counts as waiting for this."""
    job = _CURRENT.get()
    return job.waiting_for(_Span(activity, refine=refine)) if job else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def model_call(connection: contextlib.AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Hold a model's connection. Time in the queue for it, and between retries, counts as waiting for the model."""
    if not SETTING_UP.get():
        enter_stage("agent")
    with waiting_for("model"):
        async with connection as held:
            yield held


class Activities:
    """The activities of one worker's jobs. They are sampled, so a quick command costs the driver nothing."""

    def __init__(self) -> None:
        self._jobs: dict[int, JobActivity] = {}
        self._reported: dict[int, tuple[Activity, float]] = {}
        self._due = 0.0

    def start(self, job: int, has_agent: bool) -> None:
        """Begin to track a job. Call this in the job's own context."""
        self._jobs[job] = JobActivity(has_agent)
        _CURRENT.set(self._jobs[job])

    def end(self, job: int) -> None:
        self._jobs.pop(job, None)
        self._reported.pop(job, None)

    def changes(self) -> list[Event]:
        """Return an event for each job whose activity has changed, but at most once in `REPORT_SECONDS`."""
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + REPORT_SECONDS
        events = []
        for job, tracked in self._jobs.items():
            activity, began = tracked.now()
            if self._reported.get(job) != (activity, began):
                self._reported[job] = activity, began
                # This is a duration, because the driver's clock may differ from this node's.
                events.append(Event("activity", {"activity": activity, "seconds": time.monotonic() - began}, job))
        return events
