"""Serve the host's requests from the virtio-serial port.

A request names one of `OPERATIONS` in its `op` field. Its other fields become the function's keyword arguments, so the
parameter names of those functions are part of the wire format. A function returns the reply's fields, the fields
together with a binary payload, or None.
"""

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
from .commands import execute, file_access, piped, private_folder, runaways, servers, shared_disks, spares, terminal
from .errors import RequestRefused
from .network import interception
from .resources import page_cache, rehearsal

ReplyFrame = tuple[dict[str, Any], bytes]

OPERATIONS: dict[str, Callable[..., ReplyFrame | dict[str, Any] | None]] = {
    "await_engine": engine.await_engine,
    "add_image": engine.add_image,
    "unpack": engine.unpack,
    "mount_data": engine.mount_data,
    "up": engine.up,
    "build": builds.build,
    "export": builds.export,
    "quiesce": machine.quiesce,
    "resume": machine.resume,
    "rehearse": rehearsal.rehearse,
    "health": containers.health,
    "exec": execute.run,
    "exec_in_spare": spares.run,
    "start_spare": spares.start,
    "await_spare": spares.await_loaded,
    "kill": spares.kill,
    "count_processes": runaways.count_processes,
    "post": servers.post,
    "await_files": servers.await_files,
    "await_port": servers.await_port,
    "mount": shared_disks.mount,
    "read": file_access.read,
    "write": file_access.write,
    "mark": transfer.mark,
    "changes": transfer.since_mark,
    "final": transfer.since_snapshot,
    "apply": transfer.apply,
    "collect": transfer.collect,
    "deliver": transfer.deliver,
    "pause": transfer.pause,
    "survey": usage_watch.survey,
    "watch": usage_watch.watch,
    "watched": usage_watch.watched,
    "copy": usage_watch.copy,
    "digests": usage_watch.digests,
    "private": private_folder.begin,
    "private_late": private_folder.written_late,
    "private_read": private_folder.read,
    "piped": piped.start,
    "piped_read": piped.read,
    "piped_write": piped.write,
    "piped_end": piped.end,
    "terminal": terminal.start,
    "terminal_close": terminal.close,
    "terminal_read": terminal.read,
    "terminal_write": terminal.write,
    "terminal_resize": terminal.resize,
    "accept": interception.accept,
    "stop_accepting": interception.stop_accepting,
    "receive": interception.receive,
    "send": interception.send,
    "close": interception.close,
    "ping": lambda: None,
}
# These operations never block, so they are not handed to a thread.
INLINE_OPERATIONS = {"ping", "resume"}
# These operations can fill the page cache.
CACHING_OPERATIONS = {"exec", "exec_in_spare", "write", "apply"}
MAX_ERROR_CHARACTERS = 4000


class GuestServer:
    """The server reads requests from the port and answers each on a thread, reusing threads that are idle."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._writing = threading.Lock()
        self._idle_inboxes: list[queue.SimpleQueue[tuple[int, dict[str, Any]]]] = []

    def serve(self) -> None:
        self._send(frames.HELLO, {}, b"")
        unfinished: dict[int, bytearray] = {}
        with open(self._port, "rb", buffering=1 << 16) as port:
            while True:
                request, is_last, size = frames.FRAME.unpack(port.read(frames.FRAME.size))
                unfinished.setdefault(request, bytearray()).extend(port.read(size))
                if is_last:
                    self._dispatch(request, *frames.split(unfinished.pop(request)))

    def _dispatch(self, request: int, fields_json: bytes, payload: bytes) -> None:
        fields = json.loads(fields_json)
        if payload:
            fields["payload"] = payload
        if fields["op"] in INLINE_OPERATIONS:
            self._answer(request, fields)
            return
        if self._idle_inboxes:
            inbox = self._idle_inboxes.pop()
        else:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[inbox], daemon=True).start()
        inbox.put((request, fields))

    def _work(self, inbox: "queue.SimpleQueue[tuple[int, dict[str, Any]]]") -> None:
        while True:
            self._answer(*inbox.get())
            self._idle_inboxes.append(inbox)

    def _answer(self, request: int, fields: dict[str, Any]) -> None:
        op = fields.pop("op")
        try:
            result = OPERATIONS[op](**fields)
        except RequestRefused as refusal:
            result = {"error": refusal.kind, "message": str(refusal)[-MAX_ERROR_CHARACTERS:], "errno": refusal.errno}
        except Exception:
            result = {"error": "failed", "message": traceback.format_exc()[-MAX_ERROR_CHARACTERS:]}
        reply, payload = result if isinstance(result, tuple) else (result or {}, b"")
        self._send(request, reply, payload)
        if op in CACHING_OPERATIONS:
            page_cache.note_request()

    def _send(self, request: int, fields: dict[str, Any], payload: bytes) -> None:
        for frame in frames.encode(request, fields, payload):
            rest = memoryview(frame)
            with self._writing:
                while rest:
                    rest = rest[os.write(self._port, rest) :]


if __name__ == "__main__":
    threading.Thread(target=runaways.watch, daemon=True).start()
    threading.Thread(target=page_cache.trim_when_idle, daemon=True).start()
    GuestServer(os.open(glob("/dev/vport*")[0], os.O_RDWR)).serve()
