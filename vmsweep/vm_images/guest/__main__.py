"""Serve the host's requests from the virtio-serial port."""

import json
import os
import queue
import threading
import traceback
from collections.abc import Callable
from glob import glob
from typing import Any

from . import builds, containers, engine, frames, machine
from .changes import transfer, usage_watch
from .commands import execute, file_access, private_folder, runaways, terminal
from .errors import RequestRefused
from .network import interception

ReplyFrame = tuple[dict[str, Any], bytes]

OPERATIONS: dict[str, Callable[..., ReplyFrame | dict[str, Any] | None]] = {
    "await_engine": engine.await_engine,
    "add_image": engine.add_image,
    "unpack": engine.unpack,
    "up": engine.up,
    "build": builds.build,
    "export": builds.export,
    "quiesce": machine.quiesce,
    "resume": machine.resume,
    "health": containers.health,
    "exec": execute.run,
    "kill": execute.kill,
    "read": file_access.read,
    "write": file_access.write,
    "mark": transfer.mark,
    "changes": transfer.since_mark,
    "final": transfer.since_snapshot,
    "apply": transfer.apply,
    "survey": usage_watch.survey,
    "watch": usage_watch.watch,
    "watched": usage_watch.watched,
    "copy": usage_watch.copy,
    "digests": usage_watch.digests,
    "private": private_folder.begin,
    "private_late": private_folder.written_late,
    "private_read": private_folder.read,
    "terminal": terminal.start,
    "terminal_read": terminal.read,
    "terminal_write": terminal.write,
    "terminal_resize": terminal.resize,
    "accept": interception.accept,
    "receive": interception.receive,
    "send": interception.send,
    "close": interception.close,
    "ping": lambda: None,
}
# These never block, so they skip the hand-over to a thread.
INLINE = {"ping", "resume"}


class GuestServer:
    def __init__(self, port: int) -> None:
        self._port = port
        self._writing = threading.Lock()
        self._idle: list[queue.SimpleQueue[tuple[int, dict[str, Any]]]] = []

    def serve(self) -> None:
        self._send(frames.HELLO, {}, b"")
        partial: dict[int, bytearray] = {}
        with open(self._port, "rb", buffering=1 << 16) as port:
            while True:
                request, last, size = frames.FRAME.unpack(port.read(frames.FRAME.size))
                partial.setdefault(request, bytearray()).extend(port.read(size))
                if last:
                    self._dispatch(request, *frames.split(partial.pop(request)))

    def _dispatch(self, request: int, head: bytes, payload: bytes) -> None:
        fields = json.loads(head)
        if payload:
            fields["payload"] = payload
        if fields["op"] in INLINE:
            self._answer(request, fields)
            return
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[inbox], daemon=True).start()
        inbox.put((request, fields))

    def _work(self, inbox: "queue.SimpleQueue[tuple[int, dict[str, Any]]]") -> None:
        while True:
            self._answer(*inbox.get())
            self._idle.append(inbox)

    def _answer(self, request: int, fields: dict[str, Any]) -> None:
        try:
            result = OPERATIONS[fields.pop("op")](**fields)
        except RequestRefused as refusal:
            result = {"error": refusal.kind, "message": str(refusal)[-4000:], "errno": refusal.errno}
        except Exception:
            result = {"error": "failed", "message": traceback.format_exc()[-4000:]}
        self._send(request, *(result if isinstance(result, tuple) else (result or {}, b"")))

    def _send(self, request: int, fields: dict[str, Any], payload: bytes) -> None:
        for frame in frames.encode(request, fields, payload):
            rest = memoryview(frame)
            with self._writing:
                while rest:
                    rest = rest[os.write(self._port, rest) :]


if __name__ == "__main__":
    threading.Thread(target=runaways.watch, daemon=True).start()
    GuestServer(os.open(glob("/dev/vport*")[0], os.O_RDWR)).serve()
