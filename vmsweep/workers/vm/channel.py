"""Send requests to a guest's agent, and read its replies. Every byte that arrives is treated as hostile.

`vm_images/guest/frames.py` defines the wire format. Most callers use `Vm.ask`, which also validates the reply.
"""

import asyncio
import contextlib
import itertools
import socket
from dataclasses import dataclass, field
from typing import Any

from vmsweep.vm_images.guest import frames

MAX_FIELDS_BYTES = 64 * 1024
TICK_SECONDS = 1.0
PING_AFTER_TICKS = 3


class ChannelBroken(Exception):
    """The channel has ended for good. `kind` gives the cause: `closed`, `stalled` or `protocol`."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


@dataclass
class _PendingRequest:
    """A request whose reply has not yet arrived in full."""

    what: str
    """Error messages call the request by this name."""
    max_payload: int
    seconds: float
    ticks: int = 0
    received: bytearray = field(default_factory=bytearray)
    reply: asyncio.Future[tuple[bytes, bytes] | None] = field(default_factory=asyncio.Future)
    """This resolves to the reply's JSON text and payload, or to None if the channel breaks."""


class Channel:
    """The host's end of the connection to an agent.

    Each request has a deadline: the seconds that its caller allows, plus `patience` seconds. The first fault of any
    kind ends the channel for good.
    """

    def __init__(self, connection: socket.socket, patience: float, first_id: int = frames.HELLO + 1) -> None:
        connection.setblocking(False)
        self._socket = connection
        self.patience = patience
        self._ids = itertools.count(first_id)
        self._pending: dict[int, _PendingRequest] = {}
        self._unread = bytearray()
        self._send_lock = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._send_tasks: set[asyncio.Task[None]] = set()
        self._watchdog: asyncio.TimerHandle | None = None
        self._ping_id = frames.HELLO
        self.broken: ChannelBroken | None = None
        self.is_paused = False
        """The host has paused the guest, so no deadline comes nearer."""
        self._loop.add_reader(connection.fileno(), self._read)

    async def hello(self, seconds: float) -> None:
        """Wait for the greeting that a booting guest's agent sends. Call this before the guest runs."""
        await self._await_reply(
            self._expect(frames.HELLO, _PendingRequest("its start-up", max_payload=0, seconds=seconds))
        )

    async def request(
        self, fields: dict[str, Any], payload: bytes = b"", *, seconds: float, max_payload: int = 0
    ) -> tuple[bytes, bytes]:
        """Send a request, and return the JSON text and the payload of its reply."""
        request = self.post(fields, payload, seconds=seconds, max_payload=max_payload)
        return await self._await_reply(self._pending[request])

    def post(self, fields: dict[str, Any], payload: bytes = b"", seconds: float = 0, max_payload: int = 0) -> int:
        """Send a request without waiting, and return its id. The guest must still reply by the deadline."""
        if self.broken:
            raise self.broken
        request = next(self._ids)
        self._expect(request, _PendingRequest(fields["op"], max_payload, seconds + self.patience))
        # Sending gets a task of its own, so that a caller that is cancelled cannot leave half a frame behind.
        task = self._loop.create_task(self._send(request, fields, payload))
        self._send_tasks.add(task)
        task.add_done_callback(self._send_tasks.discard)
        return request

    async def replace_socket(self, connection: socket.socket) -> tuple[socket.socket, bytes]:
        """Go on over another socket. Return the old one, and the start of a frame that has been read from it."""
        async with self._send_lock:
            if self.broken:
                raise ConnectionError(f"The sandbox has ended: {self.broken}.")
            old, unread = self._socket, bytes(self._unread)
            self._loop.remove_reader(old.fileno())
            self._unread.clear()
            connection.setblocking(False)
            self._socket = connection
            self._loop.add_reader(connection.fileno(), self._read)
        return old, unread

    @property
    def unanswered(self) -> set[str]:
        """Return the operations of the requests that have no reply yet."""
        return {pending.what for pending in self._pending.values()}

    async def drain(self) -> None:
        """Wait until every request has its reply. A snapshot that is taken in mid-frame can hang its clones."""
        while self._pending:
            await self._await_reply(next(iter(self._pending.values())))

    def _expect(self, request: int, pending: _PendingRequest) -> _PendingRequest:
        self._pending[request] = pending
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(TICK_SECONDS, self._tick)
        return pending

    async def _await_reply(self, pending: _PendingRequest) -> tuple[bytes, bytes]:
        reply = None if self.broken else await asyncio.shield(pending.reply)
        if reply is None:
            assert self.broken is not None
            raise self.broken
        return reply

    async def _send(self, request: int, fields: dict[str, Any], payload: bytes) -> None:
        try:
            for frame in frames.encode(request, fields, payload):
                async with self._send_lock:
                    await self._loop.sock_sendall(self._socket, frame)
        except OSError:
            self.end("closed", "the channel closed")

    def _tick(self) -> None:
        """End the channel if a reply is overdue, and ping the guest while a slow request is pending."""
        # Time is counted in ticks, not by the clock: while this process's own loop is blocked or frozen,
        # no reply can be read, and that must not be blamed on the guest.
        self._watchdog = self._loop.call_later(TICK_SECONDS, self._tick) if self._pending else None
        if self.is_paused:
            return
        for pending in self._pending.values():
            pending.ticks += 1
            if pending.ticks * TICK_SECONDS > pending.seconds:
                self.end("stalled", f"no answer to {pending.what} in {pending.seconds:.0f} s")
                return
        slow = any(pending.ticks % PING_AFTER_TICKS == 0 for pending in self._pending.values())
        if slow and self._ping_id not in self._pending:
            self._ping_id = self.post({"op": "ping"})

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
        """Consume one frame, and tell whether a whole one had arrived. Raise `ValueError` if it breaks protocol."""
        if len(self._unread) < frames.FRAME.size:
            return False
        request, last, size = frames.FRAME.unpack_from(self._unread)
        pending = self._pending.get(request)
        if pending is None:
            raise ValueError("a frame that answers no request")
        if size > frames.MAX_FRAME or (size < frames.MAX_FRAME and not last):
            raise ValueError(f"a frame of {size} bytes")
        if len(pending.received) + size > MAX_FIELDS_BYTES + pending.max_payload:
            raise ValueError(f"too long an answer to {pending.what}")
        end = frames.FRAME.size + size
        if len(self._unread) < end:
            return False
        pending.received += self._unread[frames.FRAME.size : end]
        del self._unread[:end]
        if last:
            text, payload = frames.split(pending.received)
            if len(text) > MAX_FIELDS_BYTES or len(payload) > pending.max_payload:
                raise ValueError(f"too long an answer to {pending.what}")
            del self._pending[request]
            pending.reply.set_result((text, payload))
        return True

    def end(self, kind: str, detail: str) -> None:
        """Mark the channel as broken, and fail every pending request. Only the first call has an effect."""
        if self.broken:
            return
        self.broken = ChannelBroken(kind, detail)
        for pending in self._pending.values():
            pending.reply.set_result(None)
        self._pending.clear()
        self._unread.clear()
        if self._watchdog:
            self._watchdog.cancel()
        for task in self._send_tasks:
            task.cancel()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())

    def close(self) -> None:
        self.end("closed", "the VM was shut down")
        self._socket.close()
