"""Add jobs to a running Inspect task as samples. Such a task, which stays open for more samples, is a feed."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from inspect_ai import SampleSource, enqueue_sample
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample

from vmsweep.inspect_api import full_context
from vmsweep.workers.context.job_context import JobContext

# A task remembers every sample that it has run, so a feed is replaced after this many.
MAX_SAMPLES = 500

SampleKey = tuple[str, int]
"""A sample's id and its epoch identify the sample within a feed."""


class OpenSampleSource(SampleSource):
    """This empty data set keeps its task running, and lends that task's context to callers outside it."""

    def __init__(self) -> None:
        self.opened = asyncio.Event()
        self._context = contextvars.Context()
        self._nudged = asyncio.Event()
        self._closed = False

    async def next_samples(self) -> list[Sample] | None:
        self._context = contextvars.copy_context()
        self.opened.set()
        if not self._closed:
            await self._nudged.wait()
            self._nudged.clear()
        return None if self._closed else []

    @property
    def context(self) -> contextvars.Context:
        return self._context

    def nudge(self) -> None:
        """Make `next_samples` return, because Inspect looks at added samples only after that."""
        self._nudged.set()

    def close(self) -> None:
        """End the task once its samples are done."""
        self._closed = True
        self.nudge()


class Feed(OpenSampleSource):
    """A feed is the data set of one running task. It calls `finished` when a job's sample ends or is lost."""

    def __init__(self, finished: Callable[[JobContext, EvalSample | str], Awaitable[None]]) -> None:
        super().__init__()
        self.jobs: dict[SampleKey, JobContext] = {}
        self._finished = finished
        self._used_keys: set[SampleKey] = set()
        self._waiting: list[tuple[Sample, int]] = []

    def accepts(self, sample: Sample, epoch: int) -> bool:
        """Tell whether the sample may be added.

        Adding one id and epoch twice fails the whole task, so a retry needs a new feed.
        """
        return (
            not self._closed and len(self._used_keys) < MAX_SAMPLES and (str(sample.id), epoch) not in self._used_keys
        )

    def add(self, context: JobContext, sample: Sample) -> None:
        """Give the job's sample to the task, or hold it until the task has started."""
        job = context.job
        key = (str(sample.id), job.epoch)
        self._used_keys.add(key)
        self.jobs[key] = context
        if self.opened.is_set():
            self.context.run(enqueue_sample, sample, epoch=job.epoch)
            self.nudge()
        else:
            self._waiting.append((sample, job.epoch))

    async def next_samples(self) -> list[Sample] | None:
        for sample, epoch in self._waiting:
            enqueue_sample(sample, epoch=epoch)
            self.nudge()
        self._waiting.clear()
        return await super().next_samples()

    async def sample_complete(self, sample: EvalSample) -> None:
        sample.limit = full_context.limit_of(sample)
        await self._finished(self.jobs.pop((str(sample.id), sample.epoch)), sample)

    async def sample_abandoned(self, sample: Sample, epoch: int) -> None:
        await self._finished(self.jobs.pop((str(sample.id), epoch)), "Inspect abandoned the sample")

    async def fail(self, cause: str) -> None:
        """Report every unfinished job as lost for this cause. Call this when the task has ended."""
        self.close()
        while self.jobs:
            _, context = self.jobs.popitem()
            await self._finished(context, cause)
