"""Talk to QEMU's monitor (QMP) over a socket pair.

A guest may have taken QEMU over, so the length of a line and the number of events are both limited.
"""

import asyncio
import contextlib
import json
import socket
from typing import Any

from vmsweep.workers.vm.errors import VmLost

MAX_LINE_BYTES = 1 << 20
MAX_EVENTS_BETWEEN_ANSWERS = 100_000


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._buffer = b""
        self._lock = asyncio.Lock()
        self._last_id = 0
        self.guest_shut_down = False
        """This tells whether the guest itself powered off, reset or panicked. Call `read_to_end` before reading it."""

    async def call(self, command: str, arguments: dict[str, Any] | None = None, fd: int | None = None) -> Any:
        """Run a QMP command and return its result. Pass `fd` to send QEMU a file descriptor with the command."""
        async with self._lock:
            self._last_id += 1
            line = json.dumps({"execute": command, "arguments": arguments or {}, "id": self._last_id}).encode()
            try:
                socket.send_fds(self._socket, [line], [] if fd is None else [fd])
                for _ in range(MAX_EVENTS_BETWEEN_ANSWERS):
                    message = await self._read()
                    if message.get("id") == self._last_id:
                        if "error" in message:
                            raise VmLost(f"QEMU refused {command}: {message['error']}")
                        return message.get("return")
            except (OSError, EOFError):
                raise VmLost("QEMU has gone") from None
            raise VmLost("QEMU's monitor is flooding")

    async def read_to_end(self) -> None:
        """Read the remaining events of a QEMU that is ending, to learn whether the guest shut itself down."""
        async with self._lock:
            with contextlib.suppress(OSError, EOFError, VmLost):
                for _ in range(MAX_EVENTS_BETWEEN_ANSWERS):
                    await self._read()

    async def _read(self) -> dict[str, Any]:
        while b"\n" not in self._buffer:
            if len(self._buffer) > MAX_LINE_BYTES:
                raise VmLost("QEMU's monitor sent an overlong line")
            chunk = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
            if not chunk:
                raise EOFError
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            message = dict(json.loads(line))
            if message.get("event") == "SHUTDOWN":
                self.guest_shut_down = message["data"]["guest"] is True
        except (ValueError, TypeError, KeyError, RecursionError):
            raise VmLost("QEMU's monitor sent a malformed line") from None
        return message

    def close(self) -> None:
        self._socket.close()
