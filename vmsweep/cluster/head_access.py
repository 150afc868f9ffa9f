"""Connect to the head of whatever `--cluster` names: a saved cluster, a Ray dashboard's URL, or a Ray address."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vmsweep.cluster import kinds, registry
from vmsweep.cluster.backend import ClusterBackend
from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard
from vmsweep.cluster.transport import rpc_client, via_dashboard
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError

_DASHBOARD_URL = re.compile(r"https?://[^\s?#@]+")
_RAY_ADDRESS = re.compile(r"auto|[\w.\[\]:-]+:\d{1,5}")


@dataclass(frozen=True)
class Head:
    """An open connection to the machine on which a sweep's driver runs."""

    rpc: RpcClient
    dashboard: Dashboard | None = None
    """The driver is submitted as a Ray job to this dashboard. With None, it runs as a process on this machine."""
    address: str | None = None
    """A driver that runs on this machine connects to Ray at this address."""
    backend: ClusterBackend | None = None
    """This is None for a Ray cluster that vmsweep did not make."""

    def python(self) -> str | None:
        """Return the interpreter that runs Ray on the head, or None if the RPC server's own interpreter will do."""
        if not self.backend:
            return None
        settings = self.rpc.call("nodes.settings", self.backend.head_node())
        if not settings:
            name = self.backend.config.name
            raise InputError(f"Ray is not running on {self.rpc.name}. Run: vmsweep cluster up {name}")
        return str(settings["python"])


def is_address(cluster: str) -> bool:
    """Tell whether a value of `--cluster` is an address or a URL, and not the name of a saved cluster."""
    return cluster == "auto" or ":" in cluster


def identity(cluster: str) -> str | None:
    """Return a string that tells a cluster from an earlier one of the same name, or None if it does not exist."""
    if is_address(cluster):
        return cluster
    config = registry.find(cluster)
    return config.id if config else None


@contextlib.contextmanager
def connect(cluster: str) -> Iterator[Head]:
    """Start an RPC server on the head that a value of `--cluster` names, and yield the connection."""
    if _DASHBOARD_URL.fullmatch(cluster):
        token = _ray_auth_token()
        with via_dashboard.connect(Dashboard(url=cluster.rstrip("/"), token=token), version("ray")) as rpc:
            # The head may know its dashboard by another URL than the user does.
            yield Head(rpc, dashboard=Dashboard(url=rpc.call("dashboard_url"), token=token))
    elif _RAY_ADDRESS.fullmatch(cluster):
        with rpc_client.start_local_server() as rpc:
            yield Head(rpc, address=cluster)
    elif is_address(cluster):
        raise InputError(
            f"{cluster} is not an address that vmsweep can use. Give the cluster's dashboard, as http://HOST:8265, "
            "or on one of its own nodes HOST:6379.",
            about=cluster,
        )
    else:
        backend = kinds.load(cluster)
        with backend.connect() as rpc:
            yield Head(rpc, dashboard=backend.config.dashboard, backend=backend)


def _ray_auth_token() -> str | None:
    """Read the user's token for Ray from the places where Ray's own tools look for it."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    return file.read_text().strip() if file.is_file() else None
