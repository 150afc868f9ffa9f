"""Control one running VM: boot or restore it, send requests to its agent, save it, and explain its failure."""

import asyncio
import contextlib
import copy
import os
import socket
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from pydantic import ValidationError

from vmsweep.common.text import printable
from vmsweep.records.sandbox.node_load import Scarce
from vmsweep.records.sandbox.stack import AcceleratorName
from vmsweep.workers.density import governor
from vmsweep.workers.density.cgroups import QemuCgroup
from vmsweep.workers.density.gauges import QemuUsage
from vmsweep.workers.density.seat import VmSeat
from vmsweep.workers.vm import qemu
from vmsweep.workers.vm.channel import Channel, ChannelBroken
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost, VmMoved
from vmsweep.workers.vm.monitor import Monitor
from vmsweep.workers.vm.replies import CountReply, GuestReply, ReplyT

# A guest may take this many seconds over a request, beyond what the request itself allows.
PATIENCE: dict[AcceleratorName, float] = {"kvm": 30, "emulation": 90}
MONITOR_SECONDS = 30
# A snapshot keeps the guest's memory in a file of its own, and only the devices' state in the stream.
_IGNORE_SHARED = {"capabilities": [{"capability": "x-ignore-shared", "state": True}]}
MAX_STATE_BYTES = 64 << 20
QUIESCE_SECONDS = 300
RANDOM_SEED_BYTES = 64
# These requests start a command that has a timeout, so they wait until the VM has a processor.
COMMANDS = {"exec", "exec_in_spare"}
MOST_CLOCK_LAG_SECONDS = 1


class Vm:
    """A jailed QEMU process, with its monitor and the channel to its agent. Leaving the `with` block ends it.

    Call `await_boot` first if the VM was made with `boot`, and `restore` or `stand_by` first otherwise.
    """

    def __init__(self, hardware: qemu.Hardware, storage: qemu.Storage, *, boot: bool) -> None:
        monitor, their_monitor = socket.socketpair()
        channel, their_channel = socket.socketpair()
        with their_monitor, their_channel, contextlib.ExitStack() as owned:
            self.monitor = Monitor(monitor)
            owned.callback(self.monitor.close)
            self.channel = Channel(channel, PATIENCE[hardware.accelerator])
            owned.callback(self.channel.close)
            self._after_qemu = owned.enter_context(contextlib.ExitStack())
            self.process = qemu.start(hardware, storage, their_monitor.fileno(), their_channel.fileno(), boot=boot)
            owned.callback(self.process.close)
            self._owned = owned.pop_all()
        self.pid = 0
        """Once a state has been loaded, this is the host's id for the QEMU process."""
        self._size = hardware.size
        self._storage = storage
        self._diagnosis: asyncio.Future[VmLost | GuestFailed] | None = None
        self._governor = governor.current()
        self._governed = self._owned.enter_context(contextlib.ExitStack())
        self.seat: VmSeat | None = None
        """The governor watches the VM through this, from the moment that it has been restored or woken."""
        self._held_when_clock_was_set = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._diagnosis:
            self._diagnosis.cancel()
        self._owned.close()

    def never_pause(self) -> None:
        """Exempt the VM from pauses. Call this before the event loop may be blocked, since that could not end one."""
        if self.seat:
            self._governor.exempt(self.seat)

    def through(self, connection: socket.socket, first_id: int) -> Self:
        """Return a handle with which the running event loop can `ask` this VM over another socket, and do no more."""

        async def gone() -> VmLost | GuestFailed:
            return VmLost("its VM has gone")

        other = copy.copy(self)
        other.channel = Channel(connection, self.channel.patience, first_id)
        other._diagnosis = asyncio.ensure_future(gone())
        return other

    async def await_boot(self, seconds: float) -> None:
        """Wait until the guest's agent has started. Raise `VmLost` if it does not start within `seconds`."""
        hello = asyncio.ensure_future(self.channel.hello(seconds))
        try:
            async with self._monitor_deadline(seconds + MONITOR_SECONDS):
                await self.monitor.call("qmp_capabilities")
                # Where KVM only partly works, the guest dies in its first instructions and QEMU stays up, paused.
                while not (await asyncio.wait([hello], timeout=0.5))[0]:
                    if (status := await self._status()) != "running":
                        raise VmLost(f"QEMU stopped the guest ({status})")
                await hello
        except VmLost as error:
            raise VmLost(f"the guest did not boot: {error}") from None
        finally:
            hello.cancel()
            await asyncio.gather(hello, return_exceptions=True)

    async def restore(self, state: bytes) -> None:
        """Load a snapshot's device state, and give the clone its own time and randomness."""
        await self._load(state)
        await self._hand_to_job()

    async def stand_by(self, state: bytes, service: str) -> None:
        """Load a snapshot's device state, let the guest prepare for a command in `service`, and pause until `wake`."""
        await self._load(state)
        await self._set_clock()
        await self.ask("rehearse", GuestReply, service=service)
        async with self._monitor_deadline(MONITOR_SECONDS):
            await self.monitor.call("stop")

    async def wake(self) -> None:
        """Bring a VM that is standing by into the state in which `restore` leaves one."""
        async with self._monitor_deadline(MONITOR_SECONDS):
            await self.monitor.call("cont")
        await self._hand_to_job()

    async def _load(self, state: bytes) -> None:
        """Send QEMU a snapshot's device state, and let the guest run."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            async with self._monitor_deadline(MONITOR_SECONDS):
                pid = await self.process.program_pid()
                if pid is None:
                    raise VmLost("its jail could not be made")
                self.pid = pid
                cgroup = QemuCgroup(pid, self._size)
                self._after_qemu.callback(cgroup.close)
                await self.monitor.call("qmp_capabilities")
                await self._migrate("migrate-incoming", theirs)
                await asyncio.get_running_loop().sock_sendall(ours, state)
                while await self._status() == "inmigrate":
                    await asyncio.sleep(0.002)
                await asyncio.shield(asyncio.wrap_future(cgroup.joined))
                await self.monitor.call("cont")

    async def _hand_to_job(self) -> None:
        """Give the guest its own time and randomness, and have the governor watch it for the current job."""
        await self._set_clock()
        usage = QemuUsage(self.pid, self._storage.memory if self._storage.shared else None, self._storage.disk)
        self.seat = self._governed.enter_context(self._governor.seated(self, usage))

    async def _set_clock(self) -> None:
        """Give the guest the right time of day, and new randomness."""
        self._held_when_clock_was_set = self.held_seconds
        await self.ask("resume", GuestReply, os.urandom(RANDOM_SEED_BYTES), now_ns=time.time_ns())

    @property
    def held_seconds(self) -> float:
        """Return how long the governor has made the VM wait."""
        return self.seat.held_seconds if self.seat else 0

    async def set_paused(self, is_paused: bool) -> None:
        """Stop the guest and its clocks, or let them go on. Deadlines stand still only once QEMU has obeyed."""
        with contextlib.suppress(VmLost):  # The next request finds out what has happened.
            self.channel.is_paused = False
            await self.monitor.call("stop" if is_paused else "cont")
            self.channel.is_paused = is_paused

    def end_for_lack_of(self, resource: Scarce) -> None:
        """End the VM to make room on its node. Every request then raises `VmLost`."""
        if self._diagnosis is None:
            self._diagnosis = asyncio.Future()
            self._diagnosis.set_result(VmMoved(resource))
        self.channel.end("closed", "the VM was moved")
        self._governed.close()
        self.process.close()
        if resource == "disk":  # The file's owner may not close it until the episode next needs its VM.
            os.ftruncate(self._storage.disk, 0)

    async def save(self) -> bytes:
        """Stop the guest for good, and return its device state."""
        await self.ask("quiesce", GuestReply, seconds=QUIESCE_SECONDS)
        await self.channel.drain()
        self._governed.close()
        ours, theirs = socket.socketpair()
        state = bytearray()
        with ours, theirs:
            ours.setblocking(False)
            async with self._monitor_deadline(MONITOR_SECONDS):
                await self.monitor.call("stop")
                await self._migrate("migrate", theirs)
                while chunk := await asyncio.get_running_loop().sock_recv(ours, 1 << 20):
                    state += chunk
                    if len(state) > MAX_STATE_BYTES:
                        raise VmLost("QEMU's saved state is too large")
                while (status := (await self.monitor.call("query-migrate"))["status"]) == "active":
                    await asyncio.sleep(0.01)
                if status != "completed":
                    raise VmLost(f"QEMU could not save the guest ({status})")
                await self.monitor.call("quit")
                await self.process.wait()
        return bytes(state)

    async def _migrate(self, command: str, stream: socket.socket) -> None:
        """Make QEMU start to save or load the device state through `stream`, and close our copy of `stream`."""
        await self.monitor.call("migrate-set-capabilities", _IGNORE_SHARED)
        await self.monitor.call("getfd", {"fdname": "state"}, stream.fileno())
        stream.close()
        await self.monitor.call(command, {"uri": "fd:state"})

    async def _status(self) -> str:
        return str((await self.monitor.call("query-status"))["status"])

    @contextlib.asynccontextmanager
    async def _monitor_deadline(self, seconds: float) -> AsyncIterator[None]:
        """Limit the time that a block of monitor calls may take, and report any failure in it as `VmLost`."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise VmLost(f"QEMU did not answer in {seconds:.0f} s") from None
        except (VmLost, ChannelBroken, OSError) as error:
            self.process.close()
            raise VmLost(f"{error}. {self.process.complaint}".strip(". ")) from None

    async def ask(
        self,
        op: str,
        reply_type: type[ReplyT],
        payload: bytes = b"",
        *,
        seconds: float = 0,
        max_payload: int = 0,
        **fields: Any,
    ) -> tuple[ReplyT, bytes]:
        """Send one request to the agent, and return the validated reply and its payload.

        `GuestRefused` means that only this request failed. `VmLost` and `GuestFailed` mean that the VM has ended, and
        every later request raises the same error.
        """
        if op not in COMMANDS or not self.seat:
            return await self._ask_now(op, reply_type, payload, seconds, max_payload, fields)
        async with self._governor.command(self.seat):
            if self.seat.commands == 1 and self.held_seconds - self._held_when_clock_was_set > MOST_CLOCK_LAG_SECONDS:
                # Pauses leave the time of day behind. A jump could time out any process that is still running.
                left_running, _ = await self.ask("count_processes", CountReply)
                if not left_running.count:
                    await self._set_clock()
            return await self._ask_now(op, reply_type, payload, seconds, max_payload, fields)

    async def _ask_now(
        self,
        op: str,
        reply_type: type[ReplyT],
        payload: bytes,
        seconds: float,
        max_payload: int,
        fields: dict[str, Any],
    ) -> tuple[ReplyT, bytes]:
        try:
            request = {"op": op, **fields}
            text, data = await self.channel.request(request, payload, seconds=seconds, max_payload=max_payload)
            reply = reply_type.model_validate_json(text)
        except ValidationError:
            self.channel.end("protocol", f"a malformed answer to {op}")
        except ChannelBroken:
            pass
        else:
            if reply.error is not None:
                raise GuestRefused(reply.error, printable(reply.message), reply.errno)
            return reply, data
        # The channel has broken. All requests share one diagnosis, and each raises its own copy of the error.
        if self._diagnosis is None:
            self._governed.close()
            self._diagnosis = asyncio.ensure_future(self._diagnose())
        failure = await asyncio.shield(self._diagnosis)
        raise type(failure)(*failure.args)

    async def _diagnose(self) -> VmLost | GuestFailed:
        """Decide whether the host or the guest is to blame for the broken channel, and end QEMU.

        The guest is blamed only if it broke protocol, stalled in a healthy QEMU, or shut itself down.
        """
        broken = self.channel.broken
        assert broken is not None
        try:
            if broken.kind == "protocol":
                return GuestFailed(f"the guest broke protocol: {broken}")
            async with asyncio.timeout(MONITOR_SECONDS):
                with contextlib.suppress(VmLost):
                    if broken.kind == "stalled":
                        if (status := await self._status()) == "running":
                            return GuestFailed(f"the guest stalled: {broken}")
                        return VmLost(f"QEMU stopped the guest ({status}); is the host's disk full?")
                await self.monitor.read_to_end()
                if self.monitor.guest_shut_down:
                    return GuestFailed("the guest halted")
                return VmLost(f"QEMU ended with status {await self.process.wait()}. {self.process.complaint}".strip())
        except TimeoutError:
            return VmLost("QEMU froze")
        finally:
            self.process.close()
