"""The sweep's Ray actors."""

import asyncio
import itertools
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from vmsweep.records.errors import InputError
from vmsweep.records.events import Event
from vmsweep.records.jobs import Job, JobResult, NodeFacts, Parcel, WorkerSettings

JOBS_PER_ACTOR = 32  # one event loop, and so one core, serves them all
SLOTS_PER_CORE = {"kvm": 2, "emulation": 1, None: 16}
RESERVED_MIB = 1536  # for the system and Ray
ACTOR_MIB = 300


@dataclass(frozen=True)
class Node:
    id: str
    facts: NodeFacts
    slots: int

    @property
    def actors(self) -> int:
        return min(self.facts.cores, math.ceil(self.slots / JOBS_PER_ACTOR))

    @property
    def vm_memory_mib(self) -> int:
        return self.facts.memory_mib - RESERVED_MIB - ACTOR_MIB * self.actors


@dataclass(frozen=True)
class Joined:
    worker: int
    node: Node


@dataclass(frozen=True)
class Lost:
    worker: int
    cause: str


@dataclass(frozen=True)
class Sent:
    worker: int
    records: list[Event | JobResult]


class Pool:
    def __init__(self, settings: WorkerSettings, needs_vm: bool, slots: int | None) -> None:
        # Imported late, so that bad input is reported without waiting for Ray.
        import ray
        import ray.cloudpickle

        from vmsweep.workers.actor import Worker

        self._ray = ray
        self._pickle: Callable[[object], bytes] = ray.cloudpickle.dumps
        self._class = ray.remote(Worker)
        self._settings = settings
        self._needs_vm = needs_vm
        self._slots = slots
        self._ids = itertools.count()
        self._actors: dict[int, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # One batch at a time: while the driver is behind, nobody is polled, and the workers slow down.
        self.inbox: asyncio.Queue[Joined | Lost | Sent] = asyncio.Queue(1)
        self.nodes: list[Node] = []
        self._first: dict[str, int] = {}

    async def open(self) -> None:
        """Start one actor on each node. Raises `InputError` if a node cannot run the sweep."""
        for described in self._ray.nodes():
            if described["Alive"]:
                self._first[described["NodeID"]] = self._start(described["NodeID"])
        for node, worker in self._first.items():
            facts: NodeFacts = await self._call(worker, "check", self._needs_vm)
            self.nodes.append(Node(node, facts, self._slots or SLOTS_PER_CORE[facts.accelerator] * facts.cores))

    async def ask_any(self, method: str, *arguments: object) -> Any:
        return await self._call(next(iter(self._first.values())), method, *arguments)

    def fill(self) -> None:
        """Start each node's other actors. Every actor arrives in the inbox as `Joined`."""
        for node in self.nodes:
            self._spawn(self._join(self._first[node.id], node))
            for _ in range(node.actors - 1):
                self.add_actor(node)

    def add_actor(self, node: Node) -> None:
        self._spawn(self._join(self._start(node.id), node))

    @property
    def empty(self) -> bool:
        return not self._actors and self.inbox.empty()

    def submit(self, worker: int, jobs: list[Job]) -> None:
        async def send() -> None:
            try:
                parcels = [Parcel(job.id, job.cell, job.recipe, self._pickle(job)) for job in jobs]
                await self._call(worker, "submit", parcels)
            except Exception as error:
                await self._lose(worker, error)

        self._spawn(send())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for actor in self._actors.values():
            self._ray.kill(actor)

    def _start(self, node: str) -> int:
        worker = next(self._ids)
        # No CPUs are reserved: the scheduler counts slots, and an actor mostly waits.
        options = self._class.options(num_cpus=0, label_selector={"ray.io/node-id": node})
        self._actors[worker] = options.remote(self._settings)
        self._spawn(self._listen(worker))
        return worker

    async def _join(self, worker: int, node: Node) -> None:
        try:
            await self._call(worker, "check", self._needs_vm)
        except Exception as error:
            await self._lose(worker, error)
        else:
            if worker in self._actors:
                await self.inbox.put(Joined(worker, node))

    async def _listen(self, worker: int) -> None:
        try:
            while True:
                await self.inbox.put(Sent(worker, await self._call(worker, "poll")))
        except Exception as error:
            await self._lose(worker, error)

    async def _lose(self, worker: int, error: Exception) -> None:
        if actor := self._actors.pop(worker, None):
            self._ray.kill(actor)
            died = isinstance(error, self._ray.exceptions.RayActorError)
            await self.inbox.put(Lost(worker, "its process died" if died else str(error).strip().splitlines()[-1]))

    async def _call(self, worker: int, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._actors[worker], method).remote(*arguments)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(*error.cause.args) from None
            raise

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
