"""The main process of each node of a cluster on AWS. When it ends, the machine shuts down.

`rpc_server/cloud_boot.py` starts it as `python -m vmsweep.cluster.aws.on_node.main FOLDER`.
"""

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
from vmsweep.records.ray_cluster import NOTICE_VARIABLE

HOST_KEY = Path("/etc/ssh/ssh_host_ed25519_key.pub")
CHECK_SECONDS = 5


def _read_setup_file(names: ResourceNames, name: str) -> Any:
    stored = names.s3_prefix("setup").get(name)
    return json.loads(stored[0]) if stored else None


def _run_worker(names: ResourceNames, folder: Path, boot_settings: dict[str, Any]) -> None:
    stopping = threading.Event()
    head = _read_setup_file(names, "head.json")["address"]
    os.environ |= {"VMSWEEP_SHARED_CACHE": names.s3_prefix("cache").url, NOTICE_VARIABLE: str(folder / "notice")}
    if _read_setup_file(names, "cluster.json")["spot"]:
        threading.Thread(target=spot_notices.watch, args=[folder / "notice", stopping], daemon=True).start()
    address = nodes.source_towards(head, boot_settings["ports"][0])
    node_main.serve(_node_settings(boot_settings, address, head=head, accelerator="kvm"), stopping, once=True)


def _run_head(names: ResourceNames, folder: Path, boot_settings: dict[str, Any]) -> None:
    instance = head_login.find_head(names)
    assert instance
    stopping = threading.Event()
    scaling_file = folder / "autoscaling.json"
    idle_seconds = _refresh_settings(names, scaling_file)
    threading.Thread(target=_watch_cluster, args=[names, scaling_file, idle_seconds, stopping], daemon=True).start()

    # Workers find the head through this file, and the client finds the head's host key in it.
    address = instance["PrivateIpAddress"]
    published = {"instance": instance["InstanceId"], "address": address, "host_key": HOST_KEY.read_text()}
    names.s3_prefix("setup").put("head.json", json.dumps(published).encode())

    os.environ.update(RAY_enable_autoscaler_v2="0")  # Version 2 of the autoscaler sets nodes up over SSH.
    os.environ["AUTOSCALER_MAX_NUM_FAILURES"] = "inf"  # Otherwise a few errors from EC2 would end it for good.
    settings = _node_settings(boot_settings, address, head=None, accelerator=None)
    settings["autoscaling"] = str(scaling_file)
    node_main.serve(settings, stopping)

    live = [each["InstanceId"] for each in names.instances("pending", "running")]
    if workers := [each for each in live if each != instance["InstanceId"]]:
        names.client("ec2").terminate_instances(InstanceIds=workers)


def _refresh_settings(names: ResourceNames, scaling_file: Path) -> float:
    """Copy the autoscaler's configuration from the bucket, and return how many seconds the cluster may be idle.

    `vmsweep cluster up` may change both at any time. Ray reads the file again in each of its rounds.
    """
    settings = _read_setup_file(names, "cluster.json")
    draft = scaling_file.with_name("draft")
    draft.write_text(json.dumps(settings["autoscaling"]))
    draft.replace(scaling_file)
    return float(settings["idle_minutes"]) * 60


def _watch_cluster(names: ResourceNames, scaling_file: Path, idle_seconds: float, stopping: threading.Event) -> None:
    """Keep the settings fresh and report workers that fail. Set `stopping` once the cluster has been idle too long."""
    try:
        last_used = time.monotonic()
        log_version = None
        announcer = launch_refusals.RefusalAnnouncer(names.name)
        seen_instances: set[str] = set()
        while time.monotonic() - last_used < idle_seconds and not stopping.wait(CHECK_SECONDS):
            if runs.any_running() or runs.any_expected():
                last_used = time.monotonic()
            with contextlib.suppress(Unavailable, OSError), s3.explain_errors("read the settings"):
                idle_seconds = _refresh_settings(names, scaling_file)
                log_version = _tell_failed_setup(names, log_version)
                _tell_failed_launches(names, announcer, seen_instances)
        print(f"No sweep has run for {idle_seconds / 60:g} minutes.", flush=True)
    finally:
        stopping.set()


def _tell_failed_setup(names: ResourceNames, known_version: str | None) -> str | None:
    """Tell the sweeps if the last worker to shut down did so before its Ray had started.

    Returns the version of that worker's log. Pass it to the next call, so that each failure is told once.
    """
    log, version = names.s3_prefix("logs").get("worker") or (b"", None)
    if version != known_version and b"Ray runtime started" not in log:
        runs.tell_all(f"A worker could not set itself up, and is replaced:\n{node_paths.tail(log)}")
    return version


def _tell_failed_launches(names: ResourceNames, announcer: launch_refusals.RefusalAnnouncer, seen: set[str]) -> None:
    """Tell of workers that EC2 accepted and then ended at once, which Ray replaces without a word.

    EC2 lists an instance for about an hour after its end. `seen` keeps a later sweep from hearing of an old failure.
    """
    reasons = []
    launched = False
    for each in names.instances("running", "shutting-down", "terminated"):
        if each["InstanceId"] not in seen:
            seen.add(each["InstanceId"])
            if each["State"]["Name"] == "running":
                launched = True
            if reason := launch_refusals.failed_launch(each):
                reasons.append(reason)
    if reasons:
        announcer.refused(reasons)
    elif launched:
        announcer.launched()


def _node_settings(
    boot_settings: dict[str, Any], address: str, head: str | None, accelerator: str | None
) -> node_main.NodeSettings:
    return node_main.NodeSettings(
        python=boot_settings["python"],
        label=address,
        token=boot_settings["token"],
        ports=boot_settings["ports"],
        address=address,
        head=head,
        accelerator=accelerator,
    )


def main(folder: Path) -> None:
    boot_settings = json.loads((folder / "settings.json").read_bytes())
    names = ResourceNames(**boot_settings["names"])
    os.environ["AWS_DEFAULT_REGION"] = names.region
    if boot_settings["role"] == "head":
        _run_head(names, folder, boot_settings)
    else:
        _run_worker(names, folder, boot_settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
