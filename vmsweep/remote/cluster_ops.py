"""The work of `vmsweep cluster status` and `vmsweep cluster down`, for any kind of cluster.

It is here, and not in `vmsweep.cluster`, because it also deals with the sweeps that run on the cluster.
"""

import contextlib
import time
from pathlib import Path
from typing import Any, Literal, TypedDict

from vmsweep.cluster import head_access, worker_refusals
from vmsweep.cluster.backend import ClusterBackend, ExpectedNode, HeadGone, Note
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import run_pointer
from vmsweep.records.ray_cluster import SLOTS_PER_CORE
from vmsweep.remote import follow_run

STOP_SECONDS = 300
"""A cancelled sweep has this long to stop before its driver is killed."""


class NodeStatus(TypedDict):
    name: str
    state: Literal["ready", "starting", "missing"]
    cores: int | None
    accelerator: str | None
    slots: int


class ClusterStatus(TypedDict):
    """`vmsweep cluster status --json` prints this."""

    name: str
    state: Literal["up", "down", "unreachable"]
    problem: str | None
    nodes: list[NodeStatus]
    sweeps: list[dict[str, Any]]


def status(backend: ClusterBackend) -> ClusterStatus:
    """Describe a cluster's nodes and sweeps. A head that cannot be reached is reported in the result."""
    config = backend.config
    result = ClusterStatus(name=config.name, state="up", problem=None, nodes=[], sweeps=[])
    ray_labels: dict[str, dict[str, str]] = {}
    try:
        with head_access.connect(config.name) as head:
            result["sweeps"] = [_sweep_status(head.rpc, run) for run in _unfetched_runs(head.rpc, config.id)]
            _require_ray(head)
            ray_labels = {each["vmsweep/host"]: each for each in head.rpc.call("nodes.members", config.dashboard)}
    except InputError as error:
        result["state"] = "down" if isinstance(error, HeadGone) else "unreachable"
        result["problem"] = str(error)
    result["nodes"] = [_node_status(node, ray_labels.get(node.label, {})) for node in backend.expected_nodes()]
    return result


def _require_ray(head: head_access.Head) -> None:
    """Raise `HeadGone` if the head's machine answers but Ray is not running on it."""
    try:
        head.python()
    except InputError as error:
        raise HeadGone(str(error)) from None


def _node_status(node: ExpectedNode, ray_labels: dict[str, str]) -> NodeStatus:
    cores = int(ray_labels.get("vmsweep/cores", 0))
    accelerator = ray_labels.get("vmsweep/accelerator")
    return NodeStatus(
        name=node.name,
        state="ready" if ray_labels else node.state_if_absent,
        cores=cores or None,
        accelerator=accelerator,
        slots=cores * SLOTS_PER_CORE[accelerator] if accelerator else 0,
    )


def _unfetched_runs(rpc: RpcClient, cluster_id: str) -> list[dict[str, Any]]:
    """List the cluster's runs that no client has fetched in full. One machine may be the head of several clusters."""
    return [run for run in rpc.call("runs.unfetched") if run["cluster"] == cluster_id]


def _sweep_status(rpc: RpcClient, run: dict[str, Any]) -> dict[str, Any]:
    progress = follow_run.parse_progress(run["progress"]) if run["progress"] else None
    counts = {name: progress.total(name) if progress else 0 for name in ("planned", "done", "running")}
    return {
        "client": run["client"],
        "folder": run["folder"],
        "state": "running" if run["running"] else "ended",
        **counts,
        "refusal": _refusal(rpc, run),
    }


def _refusal(rpc: RpcClient, run: dict[str, Any]) -> str | None:
    """Say why the cloud provider last refused this sweep a worker, unless it has launched one since."""
    if not run["running"]:
        return None
    state = rpc.call("runs.poll", run["run"], 0)
    return worker_refusals.standing(state["notes"]) if state else None


def down(backend: ClusterBackend, force: bool, note: Note) -> bool:
    """Stop a cluster's sweeps, fetch their results and remove the cluster. Tell whether all of it has gone."""
    try:
        with head_access.connect(backend.config.name) as head:
            for run in _unfetched_runs(head.rpc, backend.config.id):
                if run["running"]:
                    note(f"Stopping the sweep of {run['folder']}. The same command resumes it.")
                    _stop_run(head.rpc, run["run"], grace_seconds=0 if force else STOP_SECONDS)
                _fetch_run(backend, head.rpc, run, note)
    except HeadGone:
        pass
    except InputError as error:
        # If the results are safe in the cluster's bucket, leaving the cluster up would only cost money.
        if not (force or backend.has_own_bucket):
            raise InputError(
                f"{error}\nNothing was stopped. To stop the other hosts all the same, add --force."
            ) from None
        note(f"No results could be fetched from the head: {error}")
    if not backend.down(force, note):
        return False
    backend.config.forget()
    return True


def _stop_run(rpc: RpcClient, run: str, grace_seconds: float) -> None:
    rpc.call("runs.cancel", run)
    deadline = time.monotonic() + grace_seconds
    while (state := rpc.call("runs.poll", run, 0)) and state["outcome"] is None:
        if time.monotonic() > deadline:
            at_once = True  # Killing the driver does not damage what it has stored.
            rpc.call("runs.cancel", run, at_once)
        time.sleep(1)


def _fetch_run(backend: ClusterBackend, rpc: RpcClient, run: dict[str, Any], note: Note) -> None:
    """Copy a run's results into its folder on this machine. If that folder is elsewhere, say where they stay."""
    folder = Path(run["folder"])
    pointer = run_pointer.read(folder)
    if pointer and pointer.run == run["run"]:
        note(f"Fetching {folder}")
        with contextlib.closing(follow_run.RunFollower(folder, pointer, watcher=None, rpc=rpc)) as link:
            link.refresh(insist=False)
    elif not backend.has_own_bucket:
        place = f"~/.local/share/vmsweep/runs/{run['run']}/out"
        note(f"The sweep of {folder} on {run['client']} stays on the head, in {place}.")
