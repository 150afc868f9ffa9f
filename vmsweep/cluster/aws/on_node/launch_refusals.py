"""Tell the sweeps on a head why AWS refuses to launch another worker."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

from vmsweep.cluster import worker_refusals
from vmsweep.cluster.rpc_server import node_paths, runs

REFUSED = worker_refusals.REFUSED.format(provider="AWS")
LAUNCHED = worker_refusals.LAUNCHED.format(provider="AWS")
_QUOTA_CODES = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded")
_CAPACITY_CODES = ("InsufficientInstanceCapacity", "Server.InsufficientInstanceCapacity", "UnfulfillableCapacity")
# For these reasons, EC2 accepts a request and then terminates the instance before it has booted.
_FAILED_LAUNCH_CODES = (
    "Client.InternalError",
    "Client.InvalidKMSKey.InvalidState",
    "Client.InvalidSnapshot.NotFound",
    "Client.VolumeLimitExceeded",
    "Server.InsufficientInstanceCapacity",
    "Server.InternalError",
)
_MESSAGE_CHARACTERS = 600  # A denial ends with a long encoded message, which is cut off.


@dataclass(frozen=True)
class LaunchRefusal:
    instance_type: str
    code: str
    message: str


def failed_launch(instance: dict[str, Any]) -> LaunchRefusal | None:
    """Say why EC2 ended an instance during its launch, if it did."""
    reason = instance.get("StateReason", {})
    if (code := reason.get("Code")) not in _FAILED_LAUNCH_CODES:
        return None
    return LaunchRefusal(instance["InstanceType"], code, reason.get("Message", "").removeprefix(f"{code}: "))


def explain(cluster: str, refusals: list[LaunchRefusal], flag: str = "--instance-type") -> str:
    """Give each of AWS's reasons once, and then what the user can do. `flag` chooses another type for the node."""
    lines = []
    codes = dict.fromkeys(each.code for each in refusals)
    for code in codes:
        alike = [each for each in refusals if each.code == code]
        types = ", ".join(dict.fromkeys(each.instance_type for each in alike))
        lines.append(f"  {types}: {code}: {alike[0].message[:_MESSAGE_CHARACTERS]}")
    if codes.keys() & _QUOTA_CODES:
        lines.append(f"For the command that requests a higher quota, run: vmsweep cluster up {cluster} --dry-run")
    if codes.keys() & _CAPACITY_CODES:
        lines.append(f"AWS may have another type free: vmsweep cluster up {cluster} {flag} TYPE")
    return "\n".join(lines)


class RefusalAnnouncer:
    """Tells each running sweep of each reason for a refusal once, although Ray asks AWS every few seconds.

    A sweep that begins later hears of the reason too.
    """

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._lock = threading.Lock()  # Ray launches from several threads.
        self._told: dict[str, set[str]] = {}  # This maps each running sweep to the codes that it has heard.

    def refused(self, refusals: list[LaunchRefusal]) -> None:
        codes = {each.code for each in refusals}
        text = f"{REFUSED} The cluster keeps asking.\n{explain(self._cluster, refusals)}"
        with self._lock:
            self._told = {run: self._told.get(run, set()) for run in _running()}
            for run, heard in self._told.items():
                if not codes <= heard and _tell(run, text):
                    heard |= codes

    def launched(self) -> None:
        """Tell the sweeps that have heard of a refusal that it is over."""
        with self._lock:
            for run in self._told:
                if node_paths.is_held(runs.folder(run)):
                    _tell(run, LAUNCHED)
            self._told = {}


def _running() -> list[str]:
    return [path.name for path in node_paths.kept("runs").iterdir() if node_paths.is_held(path)]


def _tell(run: str, text: str) -> bool:
    """Return whether the note was written. A full disk or a removed run must not keep the others from hearing."""
    with contextlib.suppress(OSError):
        runs.tell(runs.folder(run), text)
        return True
    return False
