"""A desk on a cluster of which only the dashboard can be reached. `desk/mailbox.py` is its other end."""

import contextlib
import hashlib
import secrets
import time
from collections.abc import Iterator

from vmsweep.cluster.rpc_server import ray_dashboard
from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard, Unanswered
from vmsweep.cluster.transport import rpc_client
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.errors import InputError

START_SECONDS = 300


@contextlib.contextmanager
def connect(dashboard: Dashboard, ray_version: str) -> Iterator[RpcClient]:
    mailbox = _Mailbox(dashboard)
    try:
        mailbox.start(ray_version)
    except Unanswered as error:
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
        with contextlib.suppress(Unanswered):
            mailbox.post(b"\n")


class _Mailbox:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard, self._name = dashboard, f"vmsweep-desk-{secrets.token_hex(8)}"
        self._number, self._node = 0, ""

    def start(self, ray_version: str) -> None:
        dashboard = self._dashboard
        if (theirs := ray_dashboard.ask(dashboard, "/api/version")["ray_version"]) != ray_version:
            raise InputError(f"The cluster at {dashboard['url']} runs Ray {theirs}, and vmsweep needs {ray_version}.")
        package = f"_ray_pkg_{hashlib.sha256(rpc_client.program()).hexdigest()[:16]}.zip"
        ray_dashboard.fetch(dashboard, f"/api/packages/gcs/{package}", rpc_client.program(), "PUT")
        job = {"submission_id": self._name, "entrypoint": f"python -m rpc_server.mailbox {self._name}"}
        ray_dashboard.ask(dashboard, "/api/jobs/", job | {"runtime_env": {"working_dir": f"gcs://{package}"}})
        deadline = time.monotonic() + START_SECONDS
        while "ready" not in ray_dashboard.ask(dashboard, f"/api/jobs/{self._name}/logs")["logs"].split("\n"):
            if ending := ray_dashboard.ending(dashboard, self._name) or (
                time.monotonic() > deadline and "it is waiting"
            ):
                raise InputError(
                    f"A job cannot start at {dashboard['url']}, where `python` must be Ray's own: {ending}"
                )
            time.sleep(0.3)
        self._node = ray_dashboard.ask(dashboard, f"/api/jobs/{self._name}")["driver_node_id"]

    def post(self, line: bytes) -> None:
        self._number += 1
        ray_dashboard.fetch(self._dashboard, f"/api/packages/gcs/{self._name}-{self._number}.zip", line, "PUT")

    def exchange(self, line: bytes) -> bytes:
        try:
            self.post(line)
            began = time.monotonic()
            while self._read("turn") != f"{self._number}\n".encode():
                time.sleep(min(1, 0.02 + (waited := time.monotonic() - began) / 10))
                if waited > 5 and (ending := ray_dashboard.ending(self._dashboard, self._name)):
                    raise ConnectionLost(f"The connection to {self._dashboard['url']} was lost: {ending}")
            return self._read("reply")
        except Unanswered as error:
            raise ConnectionLost(str(error)) from None

    def _read(self, ending: str) -> bytes:
        query = f"node_id={self._node}&filename={self._name}.{ending}&lines=-1"
        return ray_dashboard.fetch(self._dashboard, f"/api/v0/logs/file?{query}")
