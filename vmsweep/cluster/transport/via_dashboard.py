"""Reach an RPC server on a Ray cluster of which only the dashboard can be reached.

The server runs as a Ray job. `rpc_server/mailbox.py` is the other end, and explains how the bytes travel.
"""

import contextlib
import hashlib
import secrets
import time
from collections.abc import Iterator

from vmsweep.cluster.rpc_server import ray_dashboard
from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard, DashboardError
from vmsweep.cluster.transport import rpc_client
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.errors import InputError

START_SECONDS = 300
CHECK_JOB_AFTER_SECONDS = 5
"""When a reply takes longer than this, the client checks whether the server's job has ended."""


@contextlib.contextmanager
def connect(dashboard: Dashboard, ray_version: str) -> Iterator[RpcClient]:
    """Start an RPC server as a Ray job, and yield a client for it."""
    mailbox = _Mailbox(dashboard)
    try:
        mailbox.start(ray_version)
    except DashboardError as error:
        if error.status in (401, 403):
            raise InputError(
                f"Ray at {dashboard['url']} refuses the token. Put the cluster's in RAY_AUTH_TOKEN or "
                "~/.ray/auth_token or, if it has none, set RAY_AUTH_MODE=disabled."
            ) from None
        raise ConnectionLost(str(error)) from None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{dashboard['url']} is not a Ray dashboard.") from None
    try:
        yield RpcClient(dashboard["url"], mailbox.exchange)
    finally:
        with contextlib.suppress(DashboardError):
            mailbox.post(b"\n")  # An empty line tells the server to exit.


class _Mailbox:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard
        self._name = f"vmsweep-rpc-{secrets.token_hex(8)}"
        self._number = 0  # This counts the calls that have been posted.
        self._node = ""  # The server's job runs on the Ray node of this id.

    def start(self, ray_version: str) -> None:
        """Upload the server's source, submit its job, and wait until it is ready."""
        dashboard = self._dashboard
        theirs = ray_dashboard.ask(dashboard, "/api/version")["ray_version"]
        if theirs != ray_version:
            raise InputError(f"The cluster at {dashboard['url']} runs Ray {theirs}, and vmsweep needs {ray_version}.")
        package = f"_ray_pkg_{hashlib.sha256(rpc_client.program()).hexdigest()[:16]}.zip"
        ray_dashboard.fetch(dashboard, f"/api/packages/gcs/{package}", rpc_client.program(), "PUT")
        job = {"submission_id": self._name, "entrypoint": f"python -m rpc_server.mailbox {self._name}"}
        ray_dashboard.ask(dashboard, "/api/jobs/", job | {"runtime_env": {"working_dir": f"gcs://{package}"}})
        deadline = time.monotonic() + START_SECONDS
        while "ready" not in ray_dashboard.ask(dashboard, f"/api/jobs/{self._name}/logs")["logs"].split("\n"):
            ending = ray_dashboard.job_ending(dashboard, self._name)
            if not ending and time.monotonic() > deadline:
                ending = "it is waiting"
            if ending:
                raise InputError(
                    f"A job cannot start at {dashboard['url']}, where `python` must be Ray's own: {ending}"
                )
            time.sleep(0.3)
        self._node = ray_dashboard.ask(dashboard, f"/api/jobs/{self._name}")["driver_node_id"]

    def post(self, line: bytes) -> None:
        self._number += 1
        ray_dashboard.fetch(self._dashboard, f"/api/packages/gcs/{self._name}-{self._number}.zip", line, "PUT")

    def exchange(self, line: bytes) -> bytes:
        """Post a call, wait until the server has answered it, and return the reply."""
        try:
            self.post(line)
            began = time.monotonic()
            while self._read("turn") != f"{self._number}\n".encode():
                waited = time.monotonic() - began
                time.sleep(min(1, 0.02 + waited / 10))  # The longer a call takes, the less often it is polled.
                if waited > CHECK_JOB_AFTER_SECONDS and (
                    ending := ray_dashboard.job_ending(self._dashboard, self._name)
                ):
                    raise ConnectionLost(f"The connection to {self._dashboard['url']} was lost: {ending}")
            return self._read("reply")
        except DashboardError as error:
            raise ConnectionLost(str(error)) from None

    def _read(self, suffix: str) -> bytes:
        query = f"node_id={self._node}&filename={self._name}.{suffix}&lines=-1"
        return ray_dashboard.fetch(self._dashboard, f"/api/v0/logs/file?{query}")
