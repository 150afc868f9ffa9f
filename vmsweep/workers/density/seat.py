"""Hold the governor's view of one VM, and pause or continue that VM when the governor says so."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from vmsweep.records.sandbox.node_load import Scarce
from vmsweep.workers.density.cpu_turns import Contender
from vmsweep.workers.density.gauges import QemuUsage


class GovernedVm(Protocol):
    async def set_paused(self, is_paused: bool) -> None: ...

    def end_for_lack_of(self, resource: Scarce) -> None: ...


@dataclass
class Tenant:
    """A tenant is the job to which some VMs belong."""

    is_reserved: bool = False
    """The driver has set the VMs' whole size aside, so they are the last to be moved."""
    has_had_vm: bool = False
    credited_seconds: float = 0
    """This much time has been given back to the job's time limits, for pauses of its VMs."""
    moved_for: Scarce | None = None
    """The governor has ended one of the job's VMs, because the node was short of this."""


TENANT: contextvars.ContextVar[Tenant | None] = contextvars.ContextVar("tenant", default=None)


class VmSeat(Contender):
    def __init__(self, vm: GovernedVm, usage: QemuUsage) -> None:
        super().__init__()
        self.vm = vm
        self.usage = usage
        self.tenant = TENANT.get() or Tenant()
        self.may_pause = True
        self.is_busy = False
        """The VM was using a processor when it was last measured."""
        self.commands = 0
        """This many commands are running in the VM, or waiting to."""
        self._held_before = 0.0
        self.may_run = asyncio.Event()
        """This is clear while the VM is held, which is when it wants a turn and has none."""
        self.may_run.set()
        self._held_since = 0.0
        self._is_paused = False
        self.should_pause = False
        self._switching: asyncio.Task[None] | None = None
        self._watchers: list[tuple[contextvars.Context, Callable[[], AbstractContextManager[None]]]] = []
        self._watching: tuple[contextvars.Context, contextlib.ExitStack] | None = None

    @property
    def held_seconds(self) -> float:
        return self._held_before + (0 if self.may_run.is_set() else time.monotonic() - self._held_since)

    def hold(self, pause: bool) -> None:
        """Keep the VM's new commands from starting. With `pause`, also stop whatever it is running."""
        if self.may_run.is_set():
            self.may_run.clear()
            self._held_since = time.monotonic()
            self._start_watcher()
        if pause:
            self._switch(should_pause=True)

    def let_run(self) -> None:
        if not self.may_run.is_set():
            self.may_run.set()
            self._held_before += time.monotonic() - self._held_since
            self._end_watcher()
        self._switch(should_pause=False)

    def close(self) -> None:
        """Let the waiting commands go on, and send QEMU no further order."""
        self.let_run()
        if self._switching:
            self._switching.cancel()

    def _switch(self, should_pause: bool) -> None:
        self.should_pause = should_pause
        if self._is_paused != should_pause and (self._switching is None or self._switching.done()):
            self._switching = asyncio.ensure_future(self._follow_orders())

    async def _follow_orders(self) -> None:
        while self._is_paused != self.should_pause:
            self._is_paused = self.should_pause
            await self.vm.set_paused(self._is_paused)

    @contextlib.contextmanager
    def on_hold(self, watcher: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Enter the watcher, in the caller's context, for each time that the VM is held while the block runs.

        Of several such blocks at once, only one has its watcher entered.
        """
        context = contextvars.copy_context()
        self._watchers.append((context, watcher))
        self._start_watcher()
        try:
            yield
        finally:
            self._watchers = [each for each in self._watchers if each[0] is not context]
            if self._watching and self._watching[0] is context:
                self._end_watcher()
                self._start_watcher()

    def _start_watcher(self) -> None:
        if self._watchers and not self._watching and not self.may_run.is_set():
            (context, watcher), entered = self._watchers[0], contextlib.ExitStack()
            context.run(lambda: entered.enter_context(watcher()))
            self._watching = context, entered

    def _end_watcher(self) -> None:
        if self._watching:
            (context, entered), self._watching = self._watching, None
            context.run(entered.close)
