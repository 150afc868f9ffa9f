"""Set up the workers for a plan, and run a book's jobs on them."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from vmsweep.driver.dispatch import Dispatcher
from vmsweep.driver.plan import Plan
from vmsweep.driver.pool import Pool
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.request import Request
from vmsweep.driver.tickets import Book
from vmsweep.records.errors import InputError
from vmsweep.records.jobs import NodeFacts, WorkerSettings
from vmsweep.records.stack import Stack

Cluster = Callable[[], AbstractContextManager[dict[str, str]]]
"""Connects to Ray, and yields environment variables for the workers."""


@dataclass(frozen=True)
class Work:
    request: Request
    plan: Plan
    book: Book
    log: EventLog
    watcher: Watcher
    begin: Callable[[dict[str, Stack], Sequence[NodeFacts]], None]
    """Called once set-up has succeeded, with the pinned stacks."""

    def run(self, cluster: Cluster) -> None:
        """Until the jobs are done, or the user stops them."""
        self.watcher.note("Starting Ray")
        with cluster() as environment:
            asyncio.run(self._run(WorkerSettings(os.getcwd(), self.request.allow_emulation, environment)))

    async def _run(self, settings: WorkerSettings) -> None:
        with contextlib.closing(Pool(settings, bool(self.plan.stacks), self.request.slots)) as pool:
            work = asyncio.ensure_future(self._work(pool))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
            try:
                await work
            except asyncio.CancelledError:
                self.watcher.note("Stopping. What has finished is kept, and the same command runs the rest.")

    async def _work(self, pool: Pool) -> None:
        dispatcher = Dispatcher(pool, self.book, self.log, self.watcher)
        relay = asyncio.ensure_future(dispatcher.relay())
        try:
            await pool.open()
            stacks = await self._prepare(pool)
        except InputError:
            raise
        except Exception as error:
            cause = getattr(error, "cause", None) or error  # Ray wraps a worker's exception
            raise InputError(f"A worker could not be set up: {cause}\n`vmsweep doctor` checks this machine.") from None
        finally:
            relay.cancel()
        self.begin(stacks, [node.facts for node in pool.nodes])
        await dispatcher.run(stacks)

    async def _prepare(self, pool: Pool) -> dict[str, Stack]:
        """Pin every image, and start each cell's first sandbox, so that bad set-up costs no episode."""
        plan = self.plan
        if not plan.stacks:
            return {}
        largest = max(plan.stacks[key].size.memory_mib * cell.vms for cell in plan.cells for key in cell.stacks)
        for node in pool.nodes:
            if largest > node.vm_memory_mib:
                raise InputError(
                    f"A sandbox needs a VM of {largest} MiB, and {node.facts.name} can spare {node.vm_memory_mib}. "
                    "Lower the services' memory limits, or use a larger machine."
                )
            if node.facts.accelerator == "emulation":
                self.watcher.note(
                    f"KVM does not work on {node.facts.name}, so VMs are emulated: slower, and with no promise of "
                    f"isolation. Built-in test timeouts are {node.facts.time_factor:g} times as long."
                )
        stacks = dict(zip(plan.stacks, await pool.ask_any("pin", list(plan.stacks.values())), strict=True))
        for key in dict.fromkeys(key for cell in plan.cells for key in cell.stacks[:1]):
            await pool.ask_any("warm", stacks[key])
        return stacks
