"""Run the RPC server as a Ray job, for a cluster of which only the dashboard can be reached.

Usage: python -m rpc_server.mailbox NAME

The dashboard can move bytes only as uploaded packages and as log files. So each call arrives as a numbered package, and
its reply is written to the log file NAME.reply. The file NAME.turn holds the number of the last call that was answered.
`transport/via_dashboard.py` is the other end.
"""

import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv

from .server import RpcServer

IDLE_SECONDS = 600


class _MailboxServer(RpcServer):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url

    def dashboard_url(self) -> str:
        return self._url


def main(name: str) -> None:
    context: Any = ray.init(log_to_driver=False)
    logs = Path(context["session_dir"], "logs")
    turn, reply, draft = (logs / f"{name}.{suffix}" for suffix in ("turn", "reply", "draft"))
    server = _MailboxServer(f"http://{context.dashboard_url}")
    number = 0
    last_call = time.monotonic()
    turn.write_text("0\n")
    print("ready", flush=True)
    try:
        while time.monotonic() < last_call + IDLE_SECONDS:
            key = f"gcs://{name}-{number + 1}.zip"
            line = internal_kv._internal_kv_get(key)
            if line is None:
                time.sleep(0.02)
                continue
            internal_kv._internal_kv_del(key)
            if line == b"\n":
                return
            reply.write_bytes(server.answer(line))
            number += 1
            draft.write_text(f"{number}\n")
            draft.replace(turn)
            last_call = time.monotonic()
    finally:
        turn.unlink()
        reply.unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1])
