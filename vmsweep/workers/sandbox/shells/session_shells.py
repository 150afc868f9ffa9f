"""Offer shells in one sample's sandbox, and tell its session when somebody has used one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from vmsweep.common.errors import unknown
from vmsweep.records.sandbox.sample_record import SandboxRecord
from vmsweep.records.terminal import ShellOptions
from vmsweep.workers.sandbox.shells import live_shell, shell_thread
from vmsweep.workers.sandbox.shells.open_shell import OpenShell
from vmsweep.workers.vm.machine import Vm


class _Session(Protocol):
    vm: Vm
    services: list[str]
    record: SandboxRecord
    command_numbers: Iterator[int]

    def note_touch(self) -> None: ...

    def keep_prefix_private(self) -> None: ...


class SessionShells:
    def __init__(self, session: _Session, owned: contextlib.AsyncExitStack) -> None:
        """Whatever this starts later is ended with `owned`."""
        self.address = ""
        """`vmsweep connect` finds the sandbox by this address. A sample's second VM has none."""
        self._session = session
        self._owned = owned
        self._loop = asyncio.get_running_loop()
        self._task_address = ""
        self._starting_thread = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Accept shells at `address` while the block runs."""
        async with live_shell.listening(lambda *asked: self._open(self._session.vm, *asked)) as self.address:
            yield

    async def address_for_task(self) -> str:
        """Return another address, whose shells also work while the task blocks the event loop."""
        async with self._starting_thread:
            if not self._task_address:
                self._session.keep_prefix_private()
                self._session.vm.never_pause()
                listening = shell_thread.listening(self._session.vm, self._open)
                self._task_address = await self._owned.enter_async_context(listening)
        return self._task_address

    @contextlib.asynccontextmanager
    async def _open(self, vm: Vm, service: str | None, options: ShellOptions) -> AsyncIterator[OpenShell]:
        """Run a command of the user's own in the sandbox. Any thread may do this."""
        session = self._session
        service = service or session.services[0]
        if service not in session.services:
            raise unknown("service", service, session.services)
        session.record.touched = True  # The sample's loop may be blocked, and may end the sample as soon as it wakes.
        self._loop.call_soon_threadsafe(session.note_touch)
        number = next(session.command_numbers)
        try:
            with contextlib.closing(await OpenShell.start(vm, service, options, number)) as shell:
                yield shell
        finally:
            with contextlib.suppress(RuntimeError):  # The sample's loop has closed.
                self._loop.call_soon_threadsafe(session.note_touch)
            if not vm.channel.broken:
                vm.channel.post({"op": "terminal_close", "number": number})
