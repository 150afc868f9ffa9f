"""The host's end of the channel to a guest's agent. Every byte that arrives is hostile."""

import asyncio
import contextlib
import itertools
import socket
from dataclasses import dataclass, field
from typing import Any

from vmsweep.vm_images.guest import frames

MAX_FIELDS_BYTES = 64 * 1024
TICK = 1.0
PING_AFTER_TICKS = 3


class ChannelBroken(Exception):
    """`kind` is `closed`, `stalled` or `protocol`."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


@dataclass
class _Awaited:
    what: str
    max_payload: int
    seconds: float
    ticks: int = 0
    received: bytearray = field(default_factory=bytearray)
    reply: asyncio.Future[tuple[bytes, bytes] | None] = field(default_factory=asyncio.Future)
    """None if the channel broke."""


class Channel:
    """Requests with deadlines. The first fault of any kind ends the channel for good."""

    def __init__(self, connection: socket.socket, patience: float) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._patience = patience
        self._ids = itertools.count(frames.HELLO + 1)
        self._awaited: dict[int, _Awaited] = {}
        self._unread = bytearray()
        self._sending = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._watchdog: asyncio.TimerHandle | None = None
        self._ping = frames.HELLO
        self.broken: ChannelBroken | None = None
        self._loop.add_reader(connection.fileno(), self._read)

    async def hello(self, seconds: float) -> None:
        """Wait for a booting guest's agent. Call it before the guest runs."""
        await self._reply(self._expect(frames.HELLO, _Awaited("its start-up", 0, seconds)))

    async def request(
        self, fields: dict[str, Any], payload: bytes = b"", *, seconds: float, max_payload: int = 0
    ) -> tuple[bytes, bytes]:
        """The reply's JSON text and payload. The guest has `seconds`, plus the channel's patience."""
        return await self._reply(self._awaited[self.post(fields, payload, seconds, max_payload)])

    def post(self, fields: dict[str, Any], payload: bytes = b"", seconds: float = 0, max_payload: int = 0) -> int:
        """Send a request without waiting. Its reply is still due, and is dropped."""
        if self.broken:
            raise self.broken
        request = next(self._ids)
        self._expect(request, _Awaited(fields["op"], max_payload, seconds + self._patience))
        # A task of its own, since a caller that is cancelled must not leave half a frame behind.
        task = self._loop.create_task(self._send(request, fields, payload))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return request

    async def quiet(self) -> None:
        """Wait until nothing is in flight: a snapshot taken in mid-frame can wedge its clones."""
        while self._awaited:
            await self._reply(next(iter(self._awaited.values())))

    def _expect(self, request: int, awaited: _Awaited) -> _Awaited:
        self._awaited[request] = awaited
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(TICK, self._tick)
        return awaited

    async def _reply(self, awaited: _Awaited) -> tuple[bytes, bytes]:
        reply = None if self.broken else await asyncio.shield(awaited.reply)
        if reply is None:
            assert self.broken is not None
            raise self.broken
        return reply

    async def _send(self, request: int, fields: dict[str, Any], payload: bytes) -> None:
        try:
            for frame in frames.encode(request, fields, payload):
                async with self._sending:
                    await self._loop.sock_sendall(self._socket, frame)
        except OSError:
            self.end("closed", "the channel closed")

    def _tick(self) -> None:
        # Time is counted in ticks, not by the clock: while this process's own loop is blocked or frozen,
        # no reply can be read, and that must not be blamed on the guest.
        self._watchdog = self._loop.call_later(TICK, self._tick) if self._awaited else None
        for awaited in self._awaited.values():
            awaited.ticks += 1
            if awaited.ticks * TICK > awaited.seconds:
                self.end("stalled", f"no answer to {awaited.what} in {awaited.seconds:.0f} s")
                return
        slow = any(awaited.ticks % PING_AFTER_TICKS == 0 for awaited in self._awaited.values())
        if slow and self._ping not in self._awaited:
            self._ping = self.post({"op": "ping"})

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(frames.MAX_FRAME)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self.end("closed", "the channel closed")
            return
        self._unread += chunk
        try:
            while self._take_frame():
                pass
        except ValueError as error:
            self.end("protocol", str(error))

    def _take_frame(self) -> bool:
        if len(self._unread) < frames.FRAME.size:
            return False
        request, last, size = frames.FRAME.unpack_from(self._unread)
        awaited = self._awaited.get(request)
        if awaited is None:
            raise ValueError("a frame that answers no request")
        if size > frames.MAX_FRAME or (size < frames.MAX_FRAME and not last):
            raise ValueError(f"a frame of {size} bytes")
        if len(awaited.received) + size > MAX_FIELDS_BYTES + awaited.max_payload:
            raise ValueError(f"too long an answer to {awaited.what}")
        end = frames.FRAME.size + size
        if len(self._unread) < end:
            return False
        awaited.received += self._unread[frames.FRAME.size : end]
        del self._unread[:end]
        if last:
            text, payload = frames.split(awaited.received)
            if len(text) > MAX_FIELDS_BYTES or len(payload) > awaited.max_payload:
                raise ValueError(f"too long an answer to {awaited.what}")
            del self._awaited[request]
            awaited.reply.set_result((text, payload))
        return True

    def end(self, kind: str, detail: str) -> None:
        if self.broken:
            return
        self.broken = ChannelBroken(kind, detail)
        for awaited in self._awaited.values():
            awaited.reply.set_result(None)
        self._awaited.clear()
        self._unread.clear()
        if self._watchdog:
            self._watchdog.cancel()
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())

    def close(self) -> None:
        self.end("closed", "the VM was shut down")
        self._socket.close()
