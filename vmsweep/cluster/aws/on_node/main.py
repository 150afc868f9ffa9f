"""Be a node of a cluster on AWS. When this ends, the machine shuts down. Usage: python -m ... FOLDER"""

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from vmsweep.cluster.aws import head_login
from vmsweep.cluster.aws.names import ResourceNames
from vmsweep.cluster.aws.on_node import launch_refusals, spot_notices
from vmsweep.cluster.ray_runtime import node_main
from vmsweep.cluster.rpc_server import node_paths, nodes, runs
from vmsweep.common.aws import s3
from vmsweep.common.errors import Unavailable
from vmsweep.records.nodes import NOTICE_VARIABLE

HOST_KEY = Path("/etc/ssh/ssh_host_ed25519_key.pub")
LOOK_SECONDS = 5


def _stored(names: ResourceNames, name: str) -> Any:
    found = names.place("setup").get(name)
    return found and json.loads(found[0])


def _worker(names: ResourceNames, folder: Path, given: dict[str, Any]) -> None:
    stopping, head = threading.Event(), _stored(names, "head.json")["address"]
    os.environ |= {"VMSWEEP_SHARED_CACHE": names.place("cache").url, NOTICE_VARIABLE: str(folder / "notice")}
    if _stored(names, "cluster.json")["spot"]:
        threading.Thread(target=spot_notices.watch, args=[folder / "notice", stopping], daemon=True).start()
    address = nodes.source_towards(head, given["ports"][0])
    node_main.serve(_settings(given, address, head, "kvm"), stopping, once=True)


def _head(names: ResourceNames, folder: Path, given: dict[str, Any]) -> None:
    stopping, scaling = threading.Event(), folder / "autoscaling.json"

    def refresh() -> float:
        """`vmsweep cluster up` may change the settings. Ray reads this file at each of its rounds."""
        stored = _stored(names, "cluster.json")
        (draft := folder / "draft").write_text(json.dumps(stored["autoscaling"]))
        draft.replace(scaling)
        return float(stored["idle_minutes"]) * 60

    def stop_when_idle(limit: float) -> None:
        try:
            used, failure = time.monotonic(), None
            announcer, seen = launch_refusals.Announcer(names.name), set[str]()
            while time.monotonic() - used < limit and not stopping.wait(LOOK_SECONDS):
                used = time.monotonic() if runs.any_running() or runs.any_expected() else used
                with contextlib.suppress(Unavailable, OSError), s3.explained("read the settings"):
                    limit, failure = refresh(), _tell_failure(names, failure)
                    _tell_failed_launches(names, announcer, seen)
            print(f"No sweep has run for {limit / 60:g} minutes.", flush=True)
        finally:
            stopping.set()

    own = head_login.head(names)
    assert own
    threading.Thread(target=stop_when_idle, args=[refresh()], daemon=True).start()
    told = {"instance": own["InstanceId"], "address": own["PrivateIpAddress"], "host_key": HOST_KEY.read_text()}
    names.place("setup").put("head.json", json.dumps(told).encode())
    os.environ.update(RAY_enable_autoscaler_v2="0")  # the second one sets nodes up over SSH
    os.environ["AUTOSCALER_MAX_NUM_FAILURES"] = "inf"  # or a few bad answers from EC2 would end it for good
    node_main.serve(_settings(given, told["address"], None, None) | {"autoscaling": str(scaling)}, stopping)
    if workers := [
        each["InstanceId"] for each in names.instances("pending", "running") if each["InstanceId"] != told["instance"]
    ]:
        names.client("ec2").terminate_instances(InstanceIds=workers)


def _tell_failure(names: ResourceNames, told: str | None) -> str | None:
    """Of the last worker that shut down before its Ray had started. Returns its log's version."""
    log, version = names.place("logs").get("worker") or (b"", None)
    if version != told and b"Ray runtime started" not in log:
        runs.tell_all(f"A worker could not set itself up, and is replaced:\n{node_paths.tail(log)}")
    return version


def _tell_failed_launches(names: ResourceNames, announcer: launch_refusals.Announcer, seen: set[str]) -> None:
    """Tell of workers that EC2 accepted and then ended at once, which Ray replaces without a word.

    EC2 lists an instance for about an hour after its end. `seen` keeps a later sweep from hearing of an old failure.
    """
    reasons, launched = [], False
    for each in names.instances("running", "shutting-down", "terminated"):
        if each["InstanceId"] not in seen:
            seen.add(each["InstanceId"])
            launched |= each["State"]["Name"] == "running"
            if reason := launch_refusals.failed_launch(each):
                reasons.append(reason)
    if reasons:
        announcer.refused(reasons)
    elif launched:
        announcer.launched()


def _settings(given: dict[str, Any], address: str, head: str | None, accelerator: str | None) -> node_main.NodeSettings:
    return node_main.NodeSettings(
        python=given["python"],
        label=address,
        token=given["token"],
        ports=given["ports"],
        address=address,
        head=head,
        accelerator=accelerator,
    )


def main(folder: Path) -> None:
    given = json.loads((folder / "settings.json").read_bytes())
    names = ResourceNames(**given["names"])
    os.environ["AWS_DEFAULT_REGION"] = names.region
    (_head if given["role"] == "head" else _worker)(names, folder, given)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
