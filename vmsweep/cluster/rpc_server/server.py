"""The RPC server's main loop, which answers calls until the client has gone."""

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
        self._namespaces: dict[str, object] = {"blobs": blobs, "nodes": nodes, "runs": runs, "software": software}

    def open_tree(self, run: str) -> None:
        """Make the sweep folder of a run available to calls whose names start with "tree."."""
        self._namespaces["tree"] = SyncedFolder(runs.folder(run) / "out")

    def answer(self, line: bytes) -> bytes:
        """Carry out one encoded call, and return the encoded result or error."""
        name, arguments = wire.decode(line)
        namespace, _, method = name.rpartition(".")
        try:
            function: Callable[..., Any] = getattr(self._namespaces[namespace] if namespace else self, method)
            return wire.encode({"value": function(*arguments)})
        except (wire.RpcRefused, OSError, subprocess.SubprocessError) as error:
            return wire.encode({"refusal": str(error)})
        except Exception:
            return wire.encode({"refusal": traceback.format_exc()})


def serve() -> None:
    """Answer the calls that arrive on standard input. `rpc_client.LOADER` calls this."""
    server = RpcServer()
    # Replies get standard output to themselves. Whatever else is printed goes to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    node_paths.use_real_home()
    replies.write(b"\n" + wire.GREETING)  # A login script may have left a line unfinished.
    replies.flush()
    for line in sys.stdin.buffer:
        replies.write(server.answer(line))
        replies.flush()
