"""Answer calls until the caller has gone."""

import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

from . import blobs, node_paths, nodes, runs, software, wire
from .folder_sync import SyncedFolder


class RpcServer:
    def __init__(self) -> None:
        self._parts: dict[str, object] = {"blobs": blobs, "nodes": nodes, "runs": runs, "software": software}

    def open_tree(self, run: str) -> None:
        self._parts["tree"] = SyncedFolder(runs.folder(run) / "out")

    def answer(self, line: bytes) -> bytes:
        name, arguments = wire.decode(line)
        part, _, method = name.rpartition(".")
        try:
            function: Callable[..., Any] = getattr(self._parts[part] if part else self, method)
            return wire.encode({"value": function(*arguments)})
        except (wire.RpcRefused, OSError, subprocess.SubprocessError) as error:
            return wire.encode({"refusal": str(error)})
        except Exception:
            return wire.encode({"refusal": traceback.format_exc()})


def serve() -> None:
    server, replies = RpcServer(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    node_paths.at_home()
    replies.write(b"\n" + wire.GREETING)  # a login script may have printed something
    replies.flush()
    for line in sys.stdin.buffer:
        replies.write(server.answer(line))
        replies.flush()
