"""Reach the head of whatever `--cluster` names."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vmsweep.cluster import registry
from vmsweep.cluster.aws import head_login
from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.rpc_server import cloud_boot
from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard
from vmsweep.cluster.ssh import connecting
from vmsweep.cluster.transport import rpc_client, via_dashboard
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError


@dataclass(frozen=True)
class Head:
    desk: RpcClient
    dashboard: Dashboard | None
    """None: this machine stands in for the head, and the driver connects to `address`."""
    address: str | None = None
    cluster: ClusterConfig | None = None

    def python(self) -> str | None:
        """The one that its Ray runs on, if that is not the desk's."""
        if not self.cluster:
            return None
        node = cloud_boot.NODE if self.cluster.aws else self.cluster.node(self.cluster.hosts[0])
        if not (settings := self.desk.call("nodes.settings", node)):
            raise InputError(f"Ray is not running on {self.desk.name}. Run: vmsweep cluster up {self.cluster.name}")
        return str(settings["python"])


def is_address(given: str) -> bool:
    return given == "auto" or ":" in given


def identity(given: str) -> str | None:
    """It differs for a new cluster of an old name. None if there is no such cluster."""
    if is_address(given):
        return given
    return cluster.id if (cluster := registry.find(given)) else None


@contextlib.contextmanager
def reach(given: str) -> Iterator[Head]:
    if re.fullmatch(r"https?://[^\s?#@]+", given):
        dashboard = Dashboard(url=given.rstrip("/"), token=_token())
        with via_dashboard.opened(dashboard, version("ray")) as desk:
            yield Head(desk, Dashboard(url=desk.call("dashboard_url"), token=dashboard["token"]))
    elif re.fullmatch(r"auto|[\w.\[\]:-]+:\d{1,5}", given):
        with rpc_client.here() as desk:
            yield Head(desk, None, given)
    elif is_address(given):
        raise InputError(
            f"{given} is not an address that vmsweep can use. Give the cluster's dashboard, as http://HOST:8265, "
            "or on one of its own nodes HOST:6379.",
            about=given,
        )
    else:
        cluster = registry.load(given)
        name = f"the head of {given}" if cluster.aws else cluster.hosts[0]
        with head_login.connected(cluster) if cluster.aws else connecting.connected(name) as transport:
            yield Head(connecting.desk(transport, name), cluster.dashboard, None, cluster)


def _token() -> str | None:
    """From where Ray's own tools take it."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    return os.environ.get("RAY_AUTH_TOKEN") or (file.read_text().strip() if file.is_file() else None)
