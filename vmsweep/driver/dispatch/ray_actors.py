"""The sweep's Ray actors: on each node an anchor, which holds it, and the workers that run its jobs."""

import asyncio
import functools
import itertools
import shlex
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from vmsweep.common.errors import InputError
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
from vmsweep.records.nodes import NORMAL_PRIORITY, SLOTS_PER_CORE, RayCluster
from vmsweep.records.sandbox.stack import Image

NODE_SILENCE_SECONDS = 60
START_SECONDS = 600  # for a worker to load, and check its node
MAX_ASKED = 256  # nodes at a time
EQUIPPED_AT_ONCE = 32


class WorkerGone(Exception):
    """A worker was asked something after the pool had let it go."""


@dataclass
class _Owner:
    """An actor, and the tasks that end with it."""

    actor: Any
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


@dataclass
class _Worker(_Owner):
    node: str = ""
    alone: bool = False
    load: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)


class ActorPool:
    def __init__(
        self,
        connection: RayCluster,
        start: WorkerStart,
        bundled: BundledImage,
        needs_vm: bool,
        silence: int,
    ) -> None:
        """`silence`: the seconds for which a task's code may block its worker."""
        # Imported late, so that bad input is reported without waiting for Ray.
        import ray
        import ray.cloudpickle

        from vmsweep.workers import anchor
        from vmsweep.workers.actor import Worker

        self._ray = ray
        self._pickle: Callable[[object], bytes] = ray.cloudpickle.dumps
        self._worker_class = ray.remote(Worker)
        ray.cloudpickle.register_pickle_by_value(anchor)
        options: dict[str, Any] = {**connection.claim, "max_concurrency": 4}  # it answers while it installs
        self._anchor_class = ray.remote(**options)(anchor.Anchor)
        self._claim = connection.claim
        self._equip, self._equipping = connection.equip, ThreadPoolExecutor(EQUIPPED_AT_ONCE)
        self._runtimes: dict[str, dict[str, str]] = {}
        # A Ray that the user's own program connected to has none of our variables, so each worker asks for this one.
        self._plain_runtime = {"env_vars": dict(NORMAL_PRIORITY)} if connection.grows else None
        self._leaving: set[str] = set()
        self._start, self._needs_vm, self._silence = start, needs_vm, silence
        self.grows = connection.grows
        """The cluster may have more than one node."""
        self._bundled = bundled
        self._ids = itertools.count()
        self._namesakes: dict[str, dict[str, int]] = {}  # nodes may share a host name
        self._asked: list[_Owner] = []
        self._anchors: dict[str, _Owner] = {}
        self._crews: dict[str, dict[int, _Worker]] = {}
        self._workers: dict[int, _Worker] = {}
        self._barred: list[str] = []
        self._reports = _Owner(None)
        self.nodes: dict[str, Node] = {}
        self.images: list[Image] = []
        """Those of the sweep, once they are pinned."""
        # One batch at a time: while the driver is behind, nobody is polled, and the workers slow down.
        self.inbox: asyncio.Queue[Message] = asyncio.Queue(1)

    def want(self, more: int) -> None:
        """Ask Ray for this many nodes beyond those that have joined. Each arrives in the inbox."""
        more = max(0, min(more - (len(self._anchors) - len(self.nodes)), MAX_ASKED))
        while len(self._asked) > more:
            self._end(self._asked.pop())
        while len(self._asked) < more:
            selector = {"ray.io/node-id": f"!in({','.join(self._barred)})"} if self._barred else None
            self._asked.append(anchor := _Owner(self._anchor_class.options(label_selector=selector).remote()))
            anchor.spawn(self._hold(anchor))

    def release(self, node: str, bar: bool = False) -> None:
        """Let a node go, and with `bar` never use it again."""
        self.nodes.pop(node, None)
        for worker in list(self._crews.get(node, ())):
            self._end_worker(worker)
        self._crews.pop(node, None)
        if anchor := self._anchors.pop(node, None):
            self._end(anchor)
        if bar:
            self._barred.append(node)
            while self._asked:  # or one of them would take its place
                self._end(self._asked.pop())

    def has_candidates(self) -> bool:
        """Tell whether Ray has a living node that this sweep could hold, even if another sweep holds it now."""
        needed = [*self._claim.get("resources", {}), *(["CPU"] if self._claim.get("num_cpus") else [])]
        living = (node for node in self._ray.nodes() if node["Alive"] and node["NodeID"] not in self._barred)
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
        self._equipping.shutdown(wait=False, cancel_futures=True)

    def take_worker(self, node: str, alone: bool) -> tuple[int, bool]:
        """For one job, until `give_back`. Also says whether the worker is new."""
        shared = [id for id, worker in self._crews[node].items() if not worker.alone]
        chosen = min(shared, key=lambda id: self._workers[id].load, default=None)
        busy = chosen is None or self._workers[chosen].load >= JOBS_PER_ACTOR
        new = alone or (busy and len(shared) < self.nodes[node].actors)
        if new or chosen is None:
            chosen = self._start_worker(node, alone)
            self._workers[chosen].spawn(self._check_again(chosen))
        self._workers[chosen].load += 1
        return chosen, new

    def give_back(self, id: int) -> None:
        if worker := self._workers.get(id):
            worker.load -= 1
            if worker.alone:
                self._end_worker(id)

    def has(self, worker: int) -> bool:
        return worker in self._workers

    def workers(self, node: str) -> list[int]:
        return list(self._crews.get(node, ()))

    def submit(self, worker: int, jobs: list[Job]) -> None:
        self.send(worker, "submit", [PickledJob(j.id, j.payload.kind, j.cell, j.spec, self._pickle(j)) for j in jobs])

    def send(self, id: int, method: str, *arguments: object) -> None:
        async def deliver(worker: _Worker) -> None:
            try:
                await worker.started.wait()
                await self.ask(id, method, *arguments)
            except Exception as error:
                await self._lose(id, error)

        if worker := self._workers.get(id):
            worker.spawn(deliver(worker))

    async def ask(self, worker: int, method: str, *arguments: object) -> Any:
        if worker not in self._workers:
            raise WorkerGone
        try:
            return await getattr(self._workers[worker].actor, method).remote(*arguments)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(*error.cause.args) from None
            raise

    async def _hold(self, anchor: _Owner) -> None:
        try:
            node = await anchor.actor.node.remote()
        except self._ray.exceptions.RayError:
            return  # its node went before it had begun, and the next `want` asks again
        finally:
            self._asked = [each for each in self._asked if each is not anchor]
        if node in self._anchors:  # the node offers more than one unit
            self._anchors[node].spawn(self._keep(anchor))
            return
        self._anchors[node], self._crews[node] = anchor, {}
        anchor.spawn(self._join(node))
        while await self._is_alive(node):
            await asyncio.sleep(2)

    async def _keep(self, spare: _Owner) -> None:
        try:
            await asyncio.Future()
        finally:
            self._end(spare)

    async def _is_alive(self, node: str) -> bool:
        try:
            seconds = min(NODE_SILENCE_SECONDS, self._silence)
            if await _within(seconds, self._anchors[node].actor.is_leaving.remote()) and node not in self._leaving:
                self._leaving.add(node)
                self._report(Leaving(node))
        except (TimeoutError, self._ray.exceptions.RayError) as error:
            self._report(NodeLost(node, str(error) if isinstance(error, TimeoutError) else "it is gone"))
            self.release(node)
            return False
        return True

    async def _join(self, id: str) -> None:
        anchor = self._anchors[id].actor

        def call(method: str, *arguments: object) -> Any:
            return self._ray.get(getattr(anchor, method).remote(*arguments))

        try:
            if self._equip:
                python = await asyncio.wrap_future(self._equipping.submit(self._equip, call))
                self._runtimes[id] = {"py_executable": shlex.quote(python)}
            worker = self._start_worker(id, alone=False)
            facts: NodeFacts = await self._check(worker)
            if self._needs_vm:
                await self._bundled.give(functools.partial(self.ask, worker))
            holds = await self.ask(worker, "holds", self.images)
        except Exception as error:
            self._report(Unfit(id, error))
            return
        namesakes = self._namesakes.setdefault(facts.name, {})
        number = namesakes.setdefault(id, len(namesakes) + 1)
        name = facts.name + (f"/{number}" if number > 1 else "")
        free = next(each["Resources"].get("memory", 0) for each in self._ray.nodes() if each["NodeID"] == id)
        slots = self._start.settings.slots or SLOTS_PER_CORE[facts.accelerator] * facts.cores
        self.nodes[id] = Node(id, name, facts, slots, int(free) >> 20)
        await self.inbox.put(Joined(self.nodes[id], worker, holds))

    def _start_worker(self, node: str, alone: bool) -> int:
        id = next(self._ids)
        # No CPUs are reserved: the scheduler counts slots, and an actor mostly waits.
        options = self._worker_class.options(
            num_cpus=0,
            label_selector={"ray.io/node-id": node},
            runtime_env=self._runtimes.get(node, self._plain_runtime),
        )
        self._workers[id] = self._crews[node][id] = _Worker(options.remote(self._start), node=node, alone=alone)
        return id

    async def _check(self, id: int) -> Any:
        facts = await _within(START_SECONDS, self.ask(id, "check", self._needs_vm))
        self._workers[id].started.set()
        self._workers[id].spawn(self._listen(id))
        return facts

    async def _check_again(self, id: int) -> None:
        try:
            await self._check(id)
        except Exception as error:
            await self._lose(id, error)

    async def _listen(self, id: int) -> None:
        try:
            while True:
                if records := await _within(self._silence, self.ask(id, "poll")):
                    await self.inbox.put(Sent(id, records))
        except Exception as error:
            await self._lose(id, error)

    async def _lose(self, id: int, error: Exception) -> None:
        worker = self._workers[id]
        if await self._is_alive(worker.node):
            died = isinstance(error, self._ray.exceptions.RayActorError)
            cause = "its process died" if died else (str(error).strip() or repr(error)).splitlines()[-1]
            self._report(WorkerLost(worker.node, id, cause, worker.started.is_set()))
            self._end_worker(id)

    def _report(self, message: Message) -> None:
        """For a task that is about to be ended with its actor."""
        self._reports.spawn(self.inbox.put(message))

    def _end_worker(self, id: int) -> None:
        worker = self._workers.pop(id)
        del self._crews[worker.node][id]
        self._end(worker)

    def _end(self, owner: _Owner) -> None:
        for task in owner.tasks:
            task.cancel()
        if owner.actor:
            self._ray.kill(owner.actor)


async def _within(seconds: int, answer: Awaitable[Any]) -> Any:
    """Counted a second at a time, so that a driver that was blocked or suspended blames nobody."""
    future = asyncio.ensure_future(answer)
    try:
        for _ in range(seconds):
            if (await asyncio.wait([future], timeout=1))[0]:
                return future.result()
    finally:
        future.cancel()
    raise TimeoutError(f"it was silent for {seconds} s")
