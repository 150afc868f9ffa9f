"""A fresh VM with an episode's final files and no network, and one command running in it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.terminal import ShellInput, ShellOptions, ShellOutput
from vmsweep.workers.sandbox import final_files, shared_state
from vmsweep.workers.vm import accelerator, network_filter
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import GuestReply, TerminalReadReply

WAIT_SECONDS = 0.02  # for output, in each exchange
CHUNKS = 16  # that may wait in either direction
CHUNK_BYTES = 1 << 16
_SHELL = ["sh", "-c", "if command -v bash > /dev/null; then exec bash; else exec sh; fi"]


class OpenShell:
    def __init__(self, vm: Vm, opening: ShellOptions) -> None:
        self._vm, self._size = vm, opening.size
        self._typed: asyncio.Queue[bytes] = asyncio.Queue()
        self._printed: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue(CHUNKS)
        self._writing = asyncio.ensure_future(self._write())
        self._reading = asyncio.ensure_future(self._read())

    async def exchange(self, typed: ShellInput) -> ShellOutput:
        if typed.data or typed.ended:
            self._typed.put_nowait(typed.data)
        output = []
        with _explained():
            if typed.size and typed.size != self._size:
                self._size = typed.size
                await self._vm.ask("terminal_resize", GuestReply, size=typed.size)
            with contextlib.suppress(TimeoutError):
                output.append(await asyncio.wait_for(self._printed.get(), WAIT_SECONDS))
            output += [self._printed.get_nowait() for _ in range(self._printed.qsize())]
            code = self._reading.result() if self._reading.done() and not output else None
        return ShellOutput(output, code, self._typed.qsize() < CHUNKS)

    async def _write(self) -> None:
        with contextlib.suppress(VmLost, GuestFailed, GuestRefused):  # reading tells of it
            while True:
                await self._vm.ask(
                    "terminal_write", GuestReply, await self._typed.get(), seconds=network_filter.WAIT_SECONDS
                )

    async def _read(self) -> int:
        while True:
            printed, data = await self._vm.ask(
                "terminal_read", TerminalReadReply, seconds=network_filter.WAIT_SECONDS, max_payload=CHUNK_BYTES
            )
            if printed.code is not None:
                return printed.code
            await self._printed.put((printed.stream, data))

    def close(self) -> None:
        self._writing.cancel()
        self._reading.cancel()


@contextlib.asynccontextmanager
async def opened(stack: Stack, opening: ShellOptions) -> AsyncIterator[OpenShell]:
    here = shared_state.current()
    async with contextlib.AsyncExitStack() as owned:
        with _explained():
            await here.accelerator()
            snapshot = await owned.enter_async_context(here.snapshot(await here.pin(stack)))
            vm = await owned.enter_async_context(snapshot.clone())
            await final_files.restore(vm, opening.files, accelerator.time_factor(snapshot.hardware.accelerator))
            env = {"TERM": opening.term} if opening.size else {}
            command = {"argv": opening.argv or _SHELL, "env": env, "size": opening.size}
            await vm.ask("terminal", GuestReply, b"", seconds=0, max_payload=0, service=snapshot.services[0], **command)
        yield owned.enter_context(contextlib.closing(OpenShell(vm, opening)))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (VmLost, GuestFailed, GuestRefused, OSError) as error:
        raise InputError(f"The sandbox has ended: {error}") from None
