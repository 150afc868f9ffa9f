"""Set up the workers for a plan, and run a book's jobs on them."""

import asyncio
import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from vmsweep.common.errors import InputError, Unavailable
from vmsweep.driver.board.service import Boards
from vmsweep.driver.dispatch import membership, pull_waits
from vmsweep.driver.dispatch.bundled_image import BundledImage, CallWorker
from vmsweep.driver.dispatch.loop import Dispatcher
from vmsweep.driver.dispatch.messages import Joined, Leaving, Node, Sent, Unfit
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.source import JobSource
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.settings.request import Request
from vmsweep.records.events import Event
from vmsweep.records.jobs import NodeFacts, WorkerSettings
from vmsweep.records.nodes import RayCluster
from vmsweep.records.sandbox.stack import Image, Stack
from vmsweep.workers.vm.errors import FAULTS_OF_A_MACHINE

ConnectToRay = Callable[[], AbstractContextManager[RayCluster]]
"""Connects to Ray."""
Use = Callable[[ActorPool, bool], Coroutine[Any, Any, None]]
"""Is given the pool, and whether its cluster can grow."""

SILENCE_SECONDS = 600
OTHER_NODE_SECONDS = 120
SET_UP_ATTEMPTS = 3  # when a node or a worker is lost during set-up


class NoNode(Exception):
    """The sweep has no node to set up on, through no fault in its input."""


@dataclass(frozen=True)
class _SetUp:
    first: Joined
    stacks: dict[str, Stack]
    """Every stack of the plan, by its key before pinning. Those that can start are pinned."""
    unusable: dict[str, str]
    """Why each of the other stacks cannot start."""


def _silence() -> int:
    silence = os.environ.get("VMSWEEP_SILENCE_SECONDS") or str(SILENCE_SECONDS)
    if not silence.isdecimal() or int(silence) < 10:
        raise InputError(f"VMSWEEP_SILENCE_SECONDS is {silence!r}, but must be a whole number from 10.")
    return int(silence)


@dataclass(frozen=True)
class Workers:
    request: Request
    plan: Plan
    log: EventLog
    watcher: Watcher
    bundled: BundledImage
    pinned: Mapping[str, Image] = field(default_factory=dict, kw_only=True)
    """The images that the sweep's earlier runs fixed, by name."""
    keeps_images: bool = field(default=False, kw_only=True)
    """Whether the folder is to get a copy of the bundled image, even if the sweep runs on one machine."""

    def run_with(self, connection: RayCluster, use: Use) -> bool:
        """Returns False if the user stopped it."""
        return asyncio.run(self._run(connection, use))

    async def _run(self, connection: RayCluster, use: Use) -> bool:
        request = self.request
        always_asks = any(
            each is not None for each in (request.max_connections, request.token_budget, request.cost_budget)
        )
        settings = WorkerSettings(
            os.getcwd(), request.allow_emulation, connection.environment, always_asks, request.keep_files
        )
        with contextlib.closing(
            ActorPool(connection, settings, self.bundled, bool(self.plan.stacks), request.slots, _silence())
        ) as pool:
            work = asyncio.ensure_future(use(pool, connection.grows))
            ours = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if ours else ():
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
            try:
                while not work.done():
                    await asyncio.wait([work], timeout=0.5)
                    if connection.halt and connection.halt.is_set():
                        work.cancel()
                await work
            except asyncio.CancelledError:
                self.watcher.note("Stopping. What has finished is kept, and the same command runs the rest.")
                return False
        return True

    async def lend(
        self, use: Callable[[CallWorker, dict[str, Stack]], Awaitable[None]], pool: ActorPool, grows: bool
    ) -> None:
        """One worker, with the pinned stacks."""
        try:
            ready = await self._set_up(pool, grows)
        except NoNode as error:
            raise Unavailable(str(error)) from None
        relay = asyncio.ensure_future(self._relay(pool))
        try:
            await use(functools.partial(pool.ask, ready.first.worker), ready.stacks)
        finally:
            relay.cancel()

    async def _set_up(self, pool: ActorPool, grows: bool) -> _SetUp:
        """Set up on the first node that comes. If that node or its worker is lost meanwhile, begin again."""
        for _ in range(SET_UP_ATTEMPTS):
            first = None
            self.watcher.note("Starting a worker, which loads Inspect and checks its machine")
            try:
                first = await self._first_node(pool, grows)
                return await self._set_up_on(pool, first, grows)
            except (InputError, NoNode):
                raise
            except Exception as error:
                if not pool.is_loss(error):
                    cause = getattr(error, "cause", None) or error  # Ray wraps a worker's exception
                    if not isinstance(cause, FAULTS_OF_A_MACHINE):
                        raise
                    raise InputError(
                        f"A worker could not be set up: {cause}\n`vmsweep doctor` checks this machine."
                    ) from None
                self.watcher.note("A node or its worker was lost during set-up.")
                if first:
                    pool.release(first.node.id)
        raise NoNode(f"A node or its worker was lost during set-up, {SET_UP_ATTEMPTS} times.")

    async def _set_up_on(self, pool: ActorPool, first: Joined, grows: bool) -> _SetUp:
        relay = asyncio.ensure_future(self._relay(pool))
        try:
            stacks, unusable = await self._prepare(pool, first)
            if grows or self.keeps_images:
                await self.bundled.take(functools.partial(pool.ask, first.worker), stacks.values())
            pool.images = list({e.digest: e for stack in stacks.values() for e in stack.images.values()}.values())
            return _SetUp(replace(first, holds=await pool.ask(first.worker, "holds", pool.images)), stacks, unusable)
        finally:
            relay.cancel()

    async def _first_node(self, pool: ActorPool, grows: bool) -> Joined:
        """On a cluster, a node that will not do is passed over, if another comes soon."""
        problem: Exception = NoNode(
            "No node came. If AWS refused one, `vmsweep cluster up NAME --dry-run` checks the quotas. "
            "The workers of your own Ray cluster need the Ray resource `vmsweep`."
        )
        began = time.monotonic()
        deadline, told = began + membership.WAIT_SECONDS, not grows
        while time.monotonic() < deadline:
            pool.want(1)
            try:
                message = await asyncio.wait_for(pool.inbox.get(), 1)
            except TimeoutError:
                if not told and time.monotonic() > began + 30:
                    self.watcher.note("Waiting for a node that has the Ray resource `vmsweep` free.")
                    told = True
                if not pool.has_candidates():
                    if not grows:
                        raise NoNode("Ray has stopped on this machine.") from None
                elif grows and isinstance(problem, NoNode):
                    deadline = time.monotonic() + membership.WAIT_SECONDS  # another sweep holds the nodes for now
                continue
            if isinstance(message, Joined):
                try:
                    self._require_room(message.node)
                    return message
                except InputError as error:
                    message = Unfit(message.node.id, error)
            if isinstance(message, Leaving):
                pool.release(message.node, bar=True)
            if isinstance(message, Unfit) and pool.is_loss(message.error):
                pool.release(message.node)
                raise message.error
            if isinstance(message, Unfit):
                if not grows:
                    raise message.error
                self.watcher.note(f"A node is passed over: {message.error}")
                pool.release(message.node, bar=True)
                problem, deadline = message.error, min(deadline, time.monotonic() + OTHER_NODE_SECONDS)
        raise problem

    async def _relay(self, pool: ActorPool) -> None:
        """Pass on the first worker's progress, while the sweep is being set up."""
        while True:
            message = await pool.inbox.get()
            for record in message.records if isinstance(message, Sent) else []:
                if isinstance(record, Event):
                    self.log.add(record)
                    self.watcher.note(record.fields["text"])

    async def _prepare(self, pool: ActorPool, first: Joined) -> tuple[dict[str, Stack], dict[str, str]]:
        """Pin every image, and start each cell's first sandbox. Return the stacks, and why some cannot start.

        A sandbox that cannot start costs only its own samples. If none can, that is bad input, and no episode runs.
        """
        plan, facts = self.plan, first.node.facts
        if not plan.stacks:
            return {}, {}
        if facts.accelerator == "emulation":
            self.watcher.note(
                f"KVM does not work on {facts.name}, so VMs are emulated: slower, and with no promise of "
                f"isolation. Built-in test timeouts are {facts.time_factor:g} times as long."
            )
        self.watcher.note("Looking up the sandboxes' images")
        pinned = await pool.ask(first.worker, "pin", list(plan.stacks.values()), dict(self.pinned))
        found = dict(zip(plan.stacks, pinned, strict=True))
        unusable = {key: each for key, each in found.items() if isinstance(each, str)}
        stacks = plan.stacks | {key: each for key, each in found.items() if key not in unusable}
        await self._compare_pulls(functools.partial(pool.ask, first.worker), stacks, unusable)
        for key in dict.fromkeys(key for cell in plan.cells for key in cell.stacks[:1]):
            if key not in unusable and (problem := await pool.ask(first.worker, "warm", stacks[key])):
                unusable[key] = problem
        rows = [row for cell in plan.cells for row in cell.rows if not row.invalid]
        if unusable and all(row.stack in unusable for row in rows):
            key, problem = next(iter(unusable.items()))
            sample = next((f" of sample {row.sample.id}" for row in rows if row.stack == key), "")
            raise InputError(f"The sandbox{sample} cannot start. {problem}")
        return stacks, unusable

    async def _compare_pulls(self, ask: CallWorker, stacks: dict[str, Stack], unusable: dict[str, str]) -> None:
        """Tell the user if the registries have fewer pulls left than the jobs need. Only `JobRun` has jobs."""

    def _require_room(self, node: Node) -> None:
        if self.plan.stacks and (largest := self.plan.largest_vm_mib) > node.largest_vm_mib:
            raise InputError(
                f"A sandbox needs a VM of {largest} MiB, and {node.name} can spare {node.largest_vm_mib}. "
                "Lower the services' memory limits, or use a larger machine."
            )


@dataclass(frozen=True)
class JobRun(Workers):
    book: JobSource
    begin: Callable[[dict[str, Stack], Sequence[NodeFacts]], None]
    """Called once set-up has succeeded, with the pinned stacks."""
    joined: Callable[[NodeFacts], None] = lambda facts: None
    beside: Sequence[Callable[[], Coroutine[Any, Any, None]]] = ()
    """These run for as long as the jobs do."""
    boards: Boards | None = None
    record_pins: Callable[[dict[str, Stack]], None] = lambda stacks: None
    """Called with the stacks that a pull limit kept from being pinned during set-up, once they are pinned."""

    def run(self, cluster: ConnectToRay) -> None:
        """Until the jobs are done, or the user stops them."""
        _silence()
        self.watcher.note("Starting Ray")
        with cluster() as connection:
            self.run_on(connection)

    def run_on(self, connection: RayCluster) -> bool:
        return self.run_with(connection, self._work)

    async def _work(self, pool: ActorPool, grows: bool) -> None:
        try:
            ready = await self._set_up(pool, grows)
        except NoNode as error:
            self.book.stop(f"{error} The same command tries again.")
            return
        first, stacks, unusable = ready.first, ready.stacks, ready.unusable
        self.begin({key: stack for key, stack in stacks.items() if stack.images}, [first.node.facts])
        nodes = membership.Membership(pool, grows, self._admit, self.book.progress, self.log, self.watcher)
        dispatcher = Dispatcher(
            pool,
            nodes,
            self.book,
            stacks,
            unusable,
            self.request,
            self.log,
            self.watcher,
            self.boards,
            self.record_pins,
        )
        tasks = [asyncio.ensure_future(work) for work in (dispatcher.run(first), *(each() for each in self.beside))]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _compare_pulls(self, ask: CallWorker, stacks: dict[str, Stack], unusable: dict[str, str]) -> None:
        usable = {key: stack for key, stack in stacks.items() if key not in unusable}
        for text in await pull_waits.shortfalls(ask, usable, self.book.backlog(usable)):
            self.log.add(Event("setup", {"text": text}))
            self.watcher.note(text)

    def _admit(self, node: Node) -> None:
        self._require_room(node)
        self.joined(node.facts)
