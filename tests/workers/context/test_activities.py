"""A worker reports what each of its jobs is doing, and only when that changes."""

import asyncio
import contextlib

import pytest

from vmsweep.records.jobs import Job
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.context import activities, job_context


class Worker:
    """This keeps the started jobs, as a worker's eval loop does."""

    def __init__(self):
        self.reporter = activities.ActivityReporter()
        self.jobs = {}

    def start(self, number):
        context = job_context.JobContext(Job(number, "cell", None, None, 1, None), Settings())
        context.enter("uuid")
        self.jobs[number] = context.activity


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(activities, "REPORT_SECONDS", 0)
    return Worker()


def reported(worker):
    return [(event.job, event.fields["activity"]) for event in worker.reporter.changes(worker.jobs)]


async def test_each_stage_of_an_episode_is_reported_once(worker):
    worker.start(7)
    preparing = ["image"]
    with job_context.waiting_for("VM", refine=lambda: preparing[0]):
        assert reported(worker) == [(7, "image")]
        assert reported(worker) == []
        preparing[0] = "VM"
        assert reported(worker) == [(7, "VM")]
    with job_context.waiting_for("command"):
        assert reported(worker) == [(7, "set-up")]
    async with job_context.model_call(contextlib.nullcontext()):
        assert reported(worker) == [(7, "model")]
    assert reported(worker) == [(7, "agent")]
    with job_context.waiting_for("command"):
        assert reported(worker) == [(7, "command")]
    job_context.enter_stage("grading")
    async with job_context.model_call(contextlib.nullcontext()):
        assert reported(worker) == [(7, "grading")]
    del worker.jobs[7]
    assert reported(worker) == []


async def test_commands_that_come_and_go_do_not_hide_a_model_call_that_hangs(worker):
    worker.start(1)
    async with job_context.model_call(contextlib.nullcontext()):
        assert reported(worker) == [(1, "model")]
        with job_context.waiting_for("command"):
            assert reported(worker) == []
        assert reported(worker) == []


async def test_jobs_that_share_a_worker_have_their_own_activities(worker):
    async def job(number, activity):
        worker.start(number)
        job_context.enter_stage("agent")
        with job_context.waiting_for(activity):
            await release.wait()

    release = asyncio.Event()
    both = asyncio.gather(job(1, "model"), job(2, "command"))
    await asyncio.sleep(0)
    assert reported(worker) == [(1, "model"), (2, "command")]
    release.set()
    await both
