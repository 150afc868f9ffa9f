"""The actor holds episodes back when the driver does not collect its messages."""

import asyncio
import os
import pickle

from inspect_ai.dataset import Sample
from inspect_ai.model import Model

from tests.support.common import TASKS
from vmsweep.records.jobs import CellSpec, Job, JobResult, PickledJob, WorkerStart
from vmsweep.records.settings.run_settings import Settings
from vmsweep.vm_images import progress
from vmsweep.workers.jobs import outbox
from vmsweep.workers.sandbox import shared_state


async def test_while_the_driver_does_not_listen_episodes_wait_and_nothing_is_lost(monkeypatch):
    # The import is late because the module registers a hook, which a process's first eval would announce.
    from vmsweep.workers.actor import Worker

    monkeypatch.setattr(outbox, "CAPACITY", 10)
    # A worker expects to have its process to itself, so what it changes must be put back after the test.
    for owner, name in [(Model, "_connection_concurrency"), (shared_state.current(), "scheduled")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(progress, "send_to", lambda sink: None)
    worker = Worker(WorkerStart(os.getcwd(), Settings()))
    spec = CellSpec(f"{TASKS}@chatty", {"turns": 40}, "scripted/honest")
    job = Job(1, "cell", spec, Sample("x", id=1), 1, None)
    await worker.submit([PickledJob(1, "episode", "cell", spec, pickle.dumps(job))])
    messages, sizes = [], []
    try:
        while not messages or not isinstance(messages[-1], JobResult):
            batch = await worker.poll()
            messages += batch
            sizes.append(len(batch))
            await asyncio.sleep(0.2)
    finally:
        worker._running.cancel()
        await asyncio.wait([worker._running])
    assert max(sizes) <= 10 + 6
    assert sum(getattr(message, "type", "") == "llm.call" for message in messages) == 40
