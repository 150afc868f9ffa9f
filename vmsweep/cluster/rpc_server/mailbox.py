"""The desk as a Ray job, where only a cluster's dashboard can be reached.

Usage: python -m rpc_server.mailbox NAME

A call arrives as a package, and its reply is read as a log file: the dashboard moves bytes in no other way.
"""

import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv

from .server import RpcServer

IDLE_SECONDS = 600


class _Mailbox(RpcServer):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url

    def dashboard_url(self) -> str:
        return self._url


def main(name: str) -> None:
    context: Any = ray.init(log_to_driver=False)
    logs = Path(context["session_dir"], "logs")
    turn, reply, draft = (logs / f"{name}.{ending}" for ending in ("turn", "reply", "draft"))
    server, number, heard = _Mailbox(f"http://{context.dashboard_url}"), 0, time.monotonic()
    turn.write_text("0\n")
    print("ready", flush=True)
    try:
        while time.monotonic() < heard + IDLE_SECONDS:
            if (line := internal_kv._internal_kv_get(key := f"gcs://{name}-{number + 1}.zip")) is None:
                time.sleep(0.02)
                continue
            internal_kv._internal_kv_del(key)
            if line == b"\n":
                return
            reply.write_bytes(server.answer(line))
            draft.write_text(f"{(number := number + 1)}\n")
            draft.replace(turn)
            heard = time.monotonic()
    finally:
        turn.unlink()
        reply.unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1])
