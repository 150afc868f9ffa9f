"""Start, watch and end the sweep's Ray actors.

To claim a node, the driver starts a tiny actor on it, which is called an anchor. If no node is free, the anchor stays
pending, and Ray's autoscaler starts a machine for it. Once an anchor runs, the pool starts worker actors on the same
node, and those run the jobs. Whatever happens to nodes and workers becomes a message in the pool's inbox.
"""

import asyncio
import functools
import itertools
import shlex
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.user_input.sizes import MAX_SLOTS
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.messages import (
    JOBS_PER_ACTOR,
    Joined,
    Leaving,
    Message,
    Node,
    NodeLost,
    Sent,
    Unfit,
    WorkerLost,
)
from vmsweep.records.jobs import Job, NodeFacts, PickledJob, WorkerStart
from vmsweep.records.ray_cluster import NORMAL_PRIORITY, SLOTS_PER_CORE, RayCluster
from vmsweep.records.sandbox.stack import Image

NODE_SILENCE_SECONDS = 60  # A node counts as lost if its anchor does not answer for this long.
HEARTBEAT_SECONDS = 2  # The pool asks each anchor this often whether its node is still there.
START_SECONDS = 600  # A worker has this long to load and to check its node.
MAX_PENDING_NODES = 256  # The pool asks Ray for at most this many nodes at a time.
MAX_PARALLEL_INSTALLS = 32  # The pool installs the sweep's software on at most this many nodes at a time.


class WorkerGone(Exception):
    """A worker was asked something after the pool had let it go."""


@dataclass
class _Actor:
    """This holds a Ray actor's handle, and the asyncio tasks that are cancelled when the actor is ended."""

    actor: Any
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


@dataclass
class _Worker(_Actor):
    node: str = ""
    alone: bool = False
    """The worker serves a single job, and ends with it."""
    load: int = 0
    """The worker has this many jobs."""
    started: asyncio.Event = field(default_factory=asyncio.Event)


class ActorPool:
    def __init__(
        self,
        cluster: RayCluster,
        start: WorkerStart,
        bundled: BundledImage,
        needs_vm: bool,
        silence: int,
    ) -> None:
        """Begin with no actors. A worker counts as lost if a task's code blocks it for `silence` seconds."""
        # These are imported late, so that bad input is reported without waiting for Ray.
        import ray
        import ray.cloudpickle

        from vmsweep.workers import anchor
        from vmsweep.workers.process import WorkerProcess

        self._ray = ray
        self._pickle: Callable[[object], bytes] = ray.cloudpickle.dumps
        self._worker_class = ray.remote(WorkerProcess)
        self._take_first_worker = cluster.take_first_worker
        ray.cloudpickle.register_pickle_by_value(anchor)
        # An anchor has several threads, so that it answers heartbeats while it installs software.
        options: dict[str, Any] = {**cluster.claim, "max_concurrency": 4}
        self._anchor_class = ray.remote(**options)(anchor.Anchor)
        self._claim = cluster.claim
        self._equip = cluster.equip
        self._installs = ThreadPoolExecutor(MAX_PARALLEL_INSTALLS)
        self._runtimes: dict[str, dict[str, str]] = {}
        # A Ray that the user's own program connected to has none of our variables, so each worker asks for this one.
        self._plain_runtime = {"env_vars": dict(NORMAL_PRIORITY)} if cluster.grows else None
        self._leaving: set[str] = set()
        self._start = start
        self._needs_vm = needs_vm
        self._silence_seconds = silence
        self.grows = cluster.grows
        """This tells whether the cluster may have more than one node."""
        self._bundled = bundled
        self._ids = itertools.count()
        self._namesakes: dict[str, dict[str, int]] = {}
        """This numbers the nodes that share a host name, by that name and then by the node's id."""
        self._pending_anchors: list[_Actor] = []
        self._anchors: dict[str, _Actor] = {}
        self._workers_by_node: dict[str, dict[int, _Worker]] = {}
        self._workers: dict[int, _Worker] = {}
        self._excluded: list[str] = []
        """The sweep never uses these nodes again."""
        self._reports = _Actor(None)
        """This owns the tasks of `_report`, which belong to no actor and last until the pool is closed."""
        self.nodes: dict[str, Node] = {}
        self.images: list[Image] = []
        """These are the sweep's images, once they are pinned."""
        # The inbox holds one message. While the driver is behind, no worker is polled, so the workers slow down.
        self.inbox: asyncio.Queue[Message] = asyncio.Queue(1)

    def want(self, more: int) -> None:
        """Ask Ray for this many nodes beyond those that have joined. Each arrives in the inbox."""
        joining = len(self._anchors) - len(self.nodes)
        more = max(0, min(more - joining, MAX_PENDING_NODES))
        while len(self._pending_anchors) > more:
            self._end(self._pending_anchors.pop())
        while len(self._pending_anchors) < more:
            selector = {"ray.io/node-id": f"!in({','.join(self._excluded)})"} if self._excluded else None
            anchor = _Actor(self._anchor_class.options(label_selector=selector).remote())
            self._pending_anchors.append(anchor)
            anchor.spawn(self._hold_node(anchor))

    def release(self, node: str, exclude: bool = False) -> None:
        """Let a node go, and with `exclude` never use it again."""
        self.nodes.pop(node, None)
        for worker in list(self._workers_by_node.get(node, ())):
            self._end_worker(worker)
        self._workers_by_node.pop(node, None)
        if anchor := self._anchors.pop(node, None):
            self._end(anchor)
        if exclude:
            self._excluded.append(node)
            # The pending anchors do not know of the exclusion, so one of them would claim the node again.
            while self._pending_anchors:
                self._end(self._pending_anchors.pop())

    def has_candidates(self) -> bool:
        """Tell whether Ray has a living node that this sweep could hold, even if another sweep holds it now."""
        needed = list(self._claim.get("resources", {}))
        if self._claim.get("num_cpus"):
            needed.append("CPU")
        living = (node for node in self._ray.nodes() if node["Alive"] and node["NodeID"] not in self._excluded)
        return any(all(name in node["Resources"] for name in needed) for node in living)

    def is_loss(self, error: Exception) -> bool:
        """Tell whether an error means that a node or a worker has gone, as opposed to that its code has failed."""
        errors = self._ray.exceptions
        in_its_code = isinstance(error, errors.RayTaskError) or isinstance(getattr(error, "cause", None), Exception)
        return isinstance(error, WorkerGone) or (isinstance(error, errors.RayError) and not in_its_code)

    def close(self) -> None:
        self.want(0)
        for node in list(self._anchors):
            self.release(node)
        self._end(self._reports)
        self._installs.shutdown(wait=False, cancel_futures=True)

    def take_worker(self, node: str, alone: bool) -> tuple[int, bool]:
        """Choose or start a worker for one job, until `return_worker`. Return its id, and whether it is new."""
        shared = [id for id, worker in self._workers_by_node[node].items() if not worker.alone]
        chosen = min(shared, key=lambda id: self._workers[id].load, default=None)
        busy = chosen is None or self._workers[chosen].load >= JOBS_PER_ACTOR
        new = alone or (busy and len(shared) < self.nodes[node].actors)
        if new or chosen is None:
            chosen = self._start_worker(node, alone)
            self._workers[chosen].spawn(self._check_added_worker(chosen))
        self._workers[chosen].load += 1
        return chosen, new

    def return_worker(self, id: int) -> None:
        if worker := self._workers.get(id):
            worker.load -= 1
            if worker.alone:
                self._end_worker(id)

    def has(self, worker: int) -> bool:
        return worker in self._workers

    def node_of(self, worker: int) -> str:
        return self._workers[worker].node

    def workers(self, node: str) -> list[int]:
        return list(self._workers_by_node.get(node, ()))

    def submit(self, worker: int, jobs: list[Job]) -> None:
        """Send jobs to a worker. Their results arrive in the inbox."""
        self.send(worker, "submit", [PickledJob(j.id, j.payload.kind, j.cell, j.spec, self._pickle(j)) for j in jobs])

    def send(self, id: int, method: str, *arguments: object) -> None:
        """Call a worker's method once it has started, and do not wait. If the call fails, the worker counts as lost."""

        async def deliver(worker: _Worker) -> None:
            try:
                await worker.started.wait()
                await self.ask(id, method, *arguments)
            except Exception as error:
                await self._lose_worker(id, error)

        if worker := self._workers.get(id):
            worker.spawn(deliver(worker))

    async def ask(self, worker: int, method: str, *arguments: object) -> Any:
        """Call a worker's method, and return its answer. An `InputError` is raised without Ray's wrapping."""
        if worker not in self._workers:
            raise WorkerGone
        try:
            return await self._workers[worker].actor.call.remote(method, *arguments)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(*error.cause.args) from None
            raise

    async def _hold_node(self, anchor: _Actor) -> None:
        """Wait until Ray has placed an anchor, make its node join, and then watch the node for as long as it lives."""
        try:
            node = await anchor.actor.node.remote()
        except self._ray.exceptions.RayError:
            return  # The node went before its anchor had started. The next call of `want` asks again.
        finally:
            self._pending_anchors = [each for each in self._pending_anchors if each is not anchor]
        if node in self._anchors:  # The node has enough of the claimed resource for several anchors.
            self._anchors[node].spawn(self._keep_spare(anchor))
            return
        self._anchors[node] = anchor
        self._workers_by_node[node] = {}
        anchor.spawn(self._join(node))
        while await self._is_alive(node):
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _keep_spare(self, spare: _Actor) -> None:
        """Keep a node's further anchor until the node is released, so that the next anchor goes to another node."""
        try:
            await asyncio.Future()
        finally:
            self._end(spare)

    async def _is_alive(self, node: str) -> bool:
        """Tell whether the node's anchor answers. Report a node that is leaving, and report and release a lost one."""
        try:
            seconds = min(NODE_SILENCE_SECONDS, self._silence_seconds)
            is_leaving = await _within(seconds, self._anchors[node].actor.is_leaving.remote())
            if is_leaving and node not in self._leaving:
                self._leaving.add(node)
                self._report(Leaving(node))
        except (TimeoutError, self._ray.exceptions.RayError) as error:
            self._report(NodeLost(node, str(error) if isinstance(error, TimeoutError) else "it is gone"))
            self.release(node)
            return False
        return True

    async def _join(self, id: str) -> None:
        """Install the sweep's software on a node if need be, start its first worker, and report `Joined` or `Unfit`."""
        anchor = self._anchors[id].actor

        def call(method: str, *arguments: object) -> Any:
            return self._ray.get(getattr(anchor, method).remote(*arguments))

        try:
            if self._equip:
                python = await asyncio.wrap_future(self._installs.submit(self._equip, call))
                self._runtimes[id] = {"py_executable": shlex.quote(python)}
            worker = self._start_worker(id, alone=False)
            facts: NodeFacts = await self._check_worker(worker)
            if self._needs_vm:
                await self._bundled.send_to(functools.partial(self.ask, worker))
            holds = await self.ask(worker, "holds", self.images)
        except Exception as error:
            self._report(Unfit(id, error))
            return
        namesakes = self._namesakes.setdefault(facts.name, {})
        number = namesakes.setdefault(id, len(namesakes) + 1)
        name = f"{facts.name}/{number}" if number > 1 else facts.name
        free_bytes = next(each["Resources"].get("memory", 0) for each in self._ray.nodes() if each["NodeID"] == id)
        slots = self._start.settings.slots or SLOTS_PER_CORE[facts.accelerator] * facts.cores
        most_slots = MAX_SLOTS if facts.accelerator and not self._start.settings.slots else slots
        self.nodes[id] = Node(
            id=id, name=name, facts=facts, slots=slots, most_slots=most_slots, free_mib=int(free_bytes) // 2**20
        )
        await self.inbox.put(Joined(self.nodes[id], worker, holds))

    def _start_worker(self, node: str, alone: bool) -> int:
        id = next(self._ids)
        # No CPUs are reserved: the scheduler counts slots, and an actor mostly waits.
        options = self._worker_class.options(
            num_cpus=0,
            label_selector={"ray.io/node-id": node},
            runtime_env=self._runtimes.get(node, self._plain_runtime),
        )
        worker = _Worker(self._take_first_worker() or options.remote(), node=node, alone=alone)
        self._workers[id] = worker
        self._workers_by_node[node][id] = worker
        return id

    async def _check_worker(self, id: int) -> Any:
        """Have a new worker check its machine, begin to poll it, and return the facts that it found."""
        await _within(START_SECONDS, self._workers[id].actor.begin.remote(self._start))
        facts = await _within(START_SECONDS, self.ask(id, "check", self._needs_vm))
        self._workers[id].started.set()
        self._workers[id].spawn(self._poll(id))
        return facts

    async def _check_added_worker(self, id: int) -> None:
        """Check a further worker of a node that has joined. A failure loses that worker, and not the node."""
        try:
            await self._check_worker(id)
        except Exception as error:
            await self._lose_worker(id, error)

    async def _poll(self, id: int) -> None:
        try:
            while True:
                if records := await _within(self._silence_seconds, self.ask(id, "poll")):
                    await self.inbox.put(Sent(id, records))
        except Exception as error:
            await self._lose_worker(id, error)

    async def _lose_worker(self, id: int, error: Exception) -> None:
        """Report and end a worker that has failed. If its whole node has gone, only the node's loss is reported."""
        worker = self._workers[id]
        if await self._is_alive(worker.node):
            died = isinstance(error, self._ray.exceptions.RayActorError)
            cause = "its process died" if died else (str(error).strip() or repr(error)).splitlines()[-1]
            self._report(WorkerLost(worker.node, id, cause, worker.started.is_set()))
            self._end_worker(id)

    def _report(self, message: Message) -> None:
        """Put a message in the inbox from a task of its own, since the caller's task may end with its actor."""
        self._reports.spawn(self.inbox.put(message))

    def _end_worker(self, id: int) -> None:
        worker = self._workers.pop(id)
        del self._workers_by_node[worker.node][id]
        self._end(worker)

    def _end(self, owner: _Actor) -> None:
        for task in owner.tasks:
            task.cancel()
        if owner.actor:
            self._ray.kill(owner.actor)


async def _within(seconds: int, answer: Awaitable[Any]) -> Any:
    """Return the answer, or raise `TimeoutError` after this many seconds.

    The time is counted a second at a time, so that a driver that was itself blocked or suspended blames no node.
    """
    future = asyncio.ensure_future(answer)
    try:
        for _ in range(seconds):
            done, _ = await asyncio.wait([future], timeout=1)
            if done:
                return future.result()
    finally:
        future.cancel()
    raise TimeoutError(f"it was silent for {seconds} s")
