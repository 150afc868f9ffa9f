"""Test sweeps that reach a registry's pull limit, on a stand-in for Docker Hub."""

import asyncio
import functools
import gzip
import json
import os
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.driver.jobs.test_scheduler import group, steps
from tests.support import made_images
from tests.support.common import BIN, events, eventually, results, started, vmsweep, write
from tests.support.made_images import digest, layer, member
from tests.support.planning import sweep_of
from tests.support.services import fake_hub
from tests.support.services.fake_hub import HUB, PASSWORD, USER, docker_config
from tests.support.tiny_repo import IMAGE
from vmsweep.compose.stacks import SWE_IMAGES_KEY, StackReader
from vmsweep.driver.dispatch.loop import Dispatcher
from vmsweep.driver.dispatch.messages import Joined, Sent
from vmsweep.driver.dispatch.pull_waits import LatePins
from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.jobs import pending_job
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.episode_jobs import EpisodeJobs
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Room, Scheduler, Start
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.progress import EventLog
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import JobResult
from vmsweep.records.sandbox.pull_limits import PullLimit
from vmsweep.vm_images.images import layers, pinning, pull_needs
from vmsweep.workers.sandbox.shared_state import SharedState

TASK = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes
    from inspect_ai.solver import solver
    from inspect_ai.util import sandbox

    @solver
    def read_name():
        async def solve(state, generate):
            state.output.completion = await sandbox().read_file("/name")
            return state
        return solve

    @task
    def each_on_its_image(names):
        samples = [Sample("x", id=name, target=name, metadata={"name": name}) for name in names]
        return Task(samples, solver=read_name(), scorer=includes(), sandbox=("docker", "compose.yaml"))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write("task.py", TASK)
    write(
        "compose.yaml", json.dumps({"services": {"default": {"image": "team/${SAMPLE_METADATA_NAME}", "init": True}}})
    )
    with fake_hub.in_this_process(tmp_path, monkeypatch) as serving:
        yield serving


class OneNode:
    """This runs the real dispatcher, job source and pulls, with a worker whose episodes only get their images."""

    def __init__(self, names, epochs):
        self.request = sweep_of("task.py", ["scripted/honest"], {"names": names}, epochs=epochs)
        self.plan = make_plan(self.request)
        self.store = AttemptStore(Path("out"))
        self.log = EventLog(Path("out"))
        findings = RowFindings(Path("out"), {})
        self.source = EpisodeJobs(self.plan.cells, self.store, self.log, findings, None, Budget(tokens=10**9))
        self.progress = self.source.progress
        self.watcher = Mock()
        self.recorded = {}
        self.inbox = asyncio.Queue()
        self.host = SharedState()
        self.jobs = []

    async def ask(self, worker, method, stacks, earlier=None):
        if method == "pull_needs":
            return await pull_needs.needs(stacks, {})
        self.host.keep_pins(earlier)
        return [await self.host.pin_or_leave(stack) for stack in stacks]

    async def episode(self, job):
        try:
            async with pinning.prepare(next(iter(job.stack.images.values())), None):
                result = JobResult(job.id, "done")
        except PullLimit as limit:
            result = JobResult(job.id, "retry", pull_limit=limit.allowance)
        self.inbox.put_nowait(Sent(0, [result]))

    async def start(self):
        def submit(worker, jobs):
            self.jobs += [asyncio.ensure_future(self.episode(job)) for job in jobs]

        pinned = await self.ask(0, "pin", list(self.plan.stacks.values()), {})
        self.stacks = dict(zip(self.plan.stacks, pinned, strict=True))
        pool = Mock(
            inbox=self.inbox, submit=submit, ask=self.ask, nodes={"n": Mock()}, images=[], workers=lambda _: [0]
        )
        pool.nodes["n"].name = "n"
        self.membership = Mock(
            take_departed=list, take_worker=lambda *_: 0, join=lambda _, to: to.add_node("n", 2, 100_000)
        )
        self.dispatcher = Dispatcher(
            pool=pool,
            membership=self.membership,
            source=self.source,
            stacks=self.stacks,
            unusable={},
            settings=self.request,
            log=self.log,
            watcher=self.watcher,
            record_pins=self.recorded.update,
        )
        self.running = asyncio.ensure_future(self.dispatcher.run(Joined(Mock(), 0, [])))

    async def until_it_waits_with(self, done):
        def waits():
            return self.running.done() or (self.progress.waiting and self.progress.total("done") == done)

        await asyncio.to_thread(eventually, waits, 60)
        assert not self.running.done(), self.running.result()

    def attempts(self):
        (cell,) = self.plan.cells
        keys = [(cell.id, row.sample.id, epoch + 1) for row in cell.rows for epoch in range(cell.epochs)]
        return [[attempt.status for attempt in self.store.attempts(key)] for key in keys]


@pytest.fixture
def small_images(hub, own_cache, monkeypatch):
    """Push the images a to d, and cache d."""

    async def convert(blob, folder):
        return {"diff_id": digest(gzip.decompress(blob.read_bytes())), "links": []}

    async def cache():
        await pinning.fetch(await pinning.resolve("team/d", "team/d"))

    monkeypatch.setattr(layers, "convert", convert)
    for name in "abcd":
        hub.push(HUB, f"team/{name}", [layer(member(name, b""))])
    asyncio.run(cache())


@pytest.mark.parametrize("left", [1, 0], ids=["reached on the way", "reached before the tags are pinned"])
def test_cached_images_go_on_and_the_rest_wait_and_use_no_attempt(hub, small_images, monkeypatch, left):
    monkeypatch.setattr(pending_job, "MAX_ATTEMPTS", 1)
    monkeypatch.setattr(pending_job, "MAX_LOSSES", 1)
    sweep = OneNode(list("abcd"), epochs=2)

    async def run():
        hub.leave(left + 1)
        if left:  # The tags are pinned while pulls are left.
            await sweep.start()
            hub.leave(left)
        else:
            hub.leave(0)
            await sweep.start()
        await sweep.until_it_waits_with(done=2 + 2 * left)
        assert sweep.attempts()[-2:] == [["done"], ["done"]]
        assert sweep.progress.waiting == {"docker.io": f"its pull limit is reached, with {3 - left} images to pull"}
        hub.leave(100)
        await asyncio.wait_for(sweep.running, 60)

    asyncio.run(run())
    assert sweep.attempts() == [["done"]] * 8
    assert (sweep.progress.total("retries"), sweep.progress.total("running"), sweep.progress.waiting) == (0, 0, {})
    assert (sweep.membership.failed.call_count, len(sweep.recorded)) == (0, 0 if left else 3)
    assert all(stack.is_pinned for stack in sweep.recorded.values())


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_sweep_that_is_stopped_does_not_wait_for_its_images(hub, small_images, is_pinned):
    sweep = OneNode(list("ad"), epochs=1)

    async def run():
        hub.leave(1 if is_pinned else 0)
        await sweep.start()
        hub.leave(0)
        await sweep.until_it_waits_with(done=1)
        sweep.source.stop("The disk is full.")
        await asyncio.wait_for(sweep.running, 60)

    asyncio.run(run())
    assert sweep.attempts() == [[], ["done"]]


@pytest.mark.parametrize(("spent", "reason"), [(10**9, "is spent"), (9 * 10**8, "has too little left")])
def test_a_sweep_whose_budget_ends_says_so_and_does_not_wait_for_its_tags(hub, small_images, spent, reason):
    sweep = OneNode(list("ad"), epochs=1)

    async def run():
        hub.leave(0)
        await sweep.start()
        await sweep.until_it_waits_with(done=1)
        sweep.source.budget.add_attempt(EpisodeKey(sweep.plan.cells[0].id, "d", 1), spent, 0, whole=True)
        await asyncio.wait_for(sweep.running, 60)

    asyncio.run(run())
    (stopped,) = sweep.progress.stopped
    assert reason in stopped


def test_a_node_at_its_limit_leaves_an_image_to_another_and_no_node_is_asked_for_in_vain():
    job = Mock(snapshot=None, reserved=Room(), alone=False, avoid=())
    limited = {"A", "B"}
    scheduler = Scheduler([group([job] * 3, "x")], may_run=lambda node, _: node not in limited)
    for node in "AB":
        scheduler.add_node(node, 2, 1000)
    assert (steps(scheduler), scheduler.unserved(), scheduler.has_waiting()) == ([], 0, True)
    limited.remove("B")
    assert [step.node for step in steps(scheduler) if isinstance(step, Start)] == ["B", "B"]
    assert scheduler.unserved() == 1


def test_a_retry_does_not_wait_for_another_node_that_cannot_get_its_image():
    retry = Mock(snapshot=None, reserved=Room(), alone=False, avoid=("B",))
    scheduler = Scheduler([], may_run=lambda node, _: node == "B")
    for node in "AB":
        scheduler.add_node(node, 1, 1000)
    scheduler.put_urgent(retry, group([], "x"))
    assert [(step.node, step.job) for step in steps(scheduler)] == [("B", retry)]


def test_the_wait_for_an_official_image_that_stands_in_for_epochs_is_shown(hub, own_cache):
    hub.push(HUB, IMAGE, [layer(member("name", b""))])
    hub.leave(0)
    write("swe.yaml", json.dumps({SWE_IMAGES_KEY: "epoch", "services": {"default": {"image": IMAGE}}}))
    late = LatePins({"key": StackReader().read("swe.yaml", {}, None)}, lambda: None)
    assert asyncio.run(late._pin(functools.partial(OneNode(["a"], 1).ask, 0), {})) == {}
    assert late.waiting == {"images": "a registry is at its pull limit"}


def test_a_group_whose_tags_are_not_pinned_takes_no_job_for_an_image_that_it_shares(hub, small_images):
    services = {"default": {"image": "team/${SAMPLE_METADATA_NAME}"}, "shared": {"image": "team/d"}}
    write("compose.yaml", json.dumps({"services": services}))
    hub.leave(0)
    sweep = OneNode(list("da"), epochs=1)

    async def run():
        await sweep.start()
        (cell,) = sweep.plan.cells
        # A board's next wave could release such a job.
        released = PendingJob(cell, cell.rows[0], 1, sweep.stacks[cell.rows[0].stack])
        chosen = sweep.dispatcher._group_for(released, group([]))
        sweep.running.cancel()
        assert chosen.stacks == {cell.rows[0].stack}

    asyncio.run(run())


@pytest.mark.ray
@pytest.mark.vm
@pytest.mark.slow
def test_a_real_sweep_waits_at_the_limit_and_so_does_one_that_begins_there(hub, tmp_path, monkeypatch):
    def waits_with(folder, done):
        assert driver.poll() is None, Path("told").read_text()
        status = Path(folder, "status.json")
        scored = [event for event in events(folder, "episode") if event["status"] == "done"]
        return len(scored) == done and "docker.io" in json.loads(status.read_text())["waiting"]

    # The cache outlives the test, and an image that it holds from an earlier run would need no pull.
    a, b, c = (letter + os.urandom(4).hex() for letter in "abc")
    for name in (a, b, c):
        own = layer(member("name", name.encode()), member("unique", os.urandom(8)))
        hub.push(HUB, f"team/{name}", [made_images.busybox(), own], Cmd=["sleep", "inf"])
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(tmp_path / "docker"))
    command = [BIN / "vmsweep", "run", "task.py", "--model", "scripted/honest"]
    for folder, names, left in [("first", f"{a},{b}", 1), ("second", f"{c},{a}", 0)]:
        hub.pulls[USER] = hub.limits[USER] - left
        with (
            open("told", "w") as told,
            started(
                *command, "-T", f"names={names}", "--out", folder, stderr=told, stdout=subprocess.DEVNULL
            ) as driver,
        ):
            eventually(lambda: waits_with(folder, 1))  # noqa: B023
            assert "waiting for docker.io" in vmsweep("status", folder).stdout
            hub.pulls.clear()
            assert driver.wait(600) == 0, Path("told").read_text()
        told = Path("told").read_text()
        assert f"from docker.io, which has {left} left (it allows 200 in 6 hours with your login)" in told
        assert ("waiting for docker.io" in told, "Retrying" in told) == (True, False)
        (result,) = results(folder)
        assert (result["score"], result["completed"], result["attempts"]) == (1, 2, 2)
        assert len(json.loads(Path(folder, "manifest.json").read_text())["images"]) == 2
        assert len(json.loads(Path(folder, "plans/sandboxes.json").read_text())) == 2
        stored = (path.read_bytes() for path in [Path("told"), *Path(folder).rglob("*")] if path.is_file())
        assert not any(PASSWORD.encode() in data for data in stored)
