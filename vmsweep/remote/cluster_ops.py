"""A cluster together with its sweeps: how it stands, and taking it down without losing their results."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypedDict

from vmsweep.cluster import head_access, registry
from vmsweep.cluster.aws import head_login, resources
from vmsweep.cluster.aws.names import ResourceNames, tag
from vmsweep.cluster.aws.on_node import launch_refusals
from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.ssh import hosts
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError
from vmsweep.records.nodes import SLOTS_PER_CORE
from vmsweep.remote import follow_run, run_pointer

STOP_SECONDS = 300
Note = Callable[[str], None]


class NodeStatus(TypedDict):
    name: str
    state: Literal["ready", "starting", "missing"]
    cores: int | None
    accelerator: str | None
    slots: int


class ClusterStatus(TypedDict):
    name: str
    state: Literal["up", "down", "unreachable"]
    problem: str | None
    nodes: list[NodeStatus]
    sweeps: list[dict[str, Any]]


def status(cluster: ClusterConfig) -> ClusterStatus:
    result = ClusterStatus(name=cluster.name, state="up", problem=None, nodes=[], sweeps=[])
    members: dict[str, dict[str, str]] = {}
    try:
        with head_access.reach(cluster.name) as head:
            result["sweeps"] = [_sweep(run) | {"refusal": _refusal(head, run)} for run in _runs(head, cluster)]
            try:
                head.python()
            except InputError as error:
                raise head_login.Gone(str(error)) from None
            members = {each["vmsweep/host"]: each for each in head.desk.call("nodes.members", cluster.dashboard)}
    except InputError as error:
        result |= {"state": "down" if isinstance(error, head_login.Gone) else "unreachable", "problem": str(error)}
    expected = {registry.label(host): host for host in cluster.hosts}
    if cluster.aws:
        with s3.explained(f"list the instances of {cluster.name}"):
            for each in ResourceNames.of(cluster).instances("pending", "running"):
                facts = (
                    tag(each, "ray-node-type"),
                    each["InstanceId"],
                    each["InstanceType"],
                    each.get("InstanceLifecycle"),
                )
                expected[each.get("PrivateIpAddress") or each["InstanceId"]] = " ".join(filter(None, facts))
    for label, name in expected.items():
        labels = members.get(label, {})
        cores, accelerator = int(labels.get("vmsweep/cores", 0)), labels.get("vmsweep/accelerator")
        result["nodes"].append(
            NodeStatus(
                name=name,
                state="ready" if labels else "starting" if cluster.aws else "missing",
                cores=cores or None,
                accelerator=accelerator,
                slots=cores * SLOTS_PER_CORE[accelerator] if accelerator else 0,
            )
        )
    return result


def _runs(head: head_access.Head, cluster: ClusterConfig) -> list[dict[str, Any]]:
    return [run for run in head.desk.call("runs.unfetched") if run["cluster"] == cluster.id]


def _sweep(run: dict[str, Any]) -> dict[str, Any]:
    progress = run["progress"] and follow_run.progress(run["progress"])
    counts = {name: progress.total(name) if progress else 0 for name in ("planned", "done", "running")}
    return {
        "client": run["client"],
        "folder": run["folder"],
        "state": "running" if run["running"] else "ended",
    } | counts


def _refusal(head: head_access.Head, run: dict[str, Any]) -> str | None:
    """Say why AWS last refused this sweep a worker, unless AWS has launched one since."""
    state = run["running"] and head.desk.call("runs.poll", run["run"], 0)
    return launch_refusals.standing(state["notes"]) if state else None


def down(cluster: ClusterConfig, force: bool, note: Note) -> bool:
    """Returns whether all of it has gone."""
    try:
        with head_access.reach(cluster.name) as head:
            for run in _runs(head, cluster):
                _bring_home(head, run, force, note)
    except head_login.Gone:
        pass
    except InputError as error:
        if not (force or cluster.aws):  # on AWS the results are in the bucket, and waiting costs money
            raise InputError(
                f"{error}\nNothing was stopped. To stop the other hosts all the same, add --force."
            ) from None
        note(f"No results could be fetched from the head: {error}")
    if cluster.aws:
        remove_from_aws(cluster.name, cluster.aws.region, cluster.account, note)
    elif problems := hosts.down(cluster, cluster.hosts):
        note("\n".join(problems))
        if not force:
            note("Run this again when they can be reached or, to forget them, add --force.")
            return False
    cluster.forget()
    return True


def remove_from_aws(name: str, region: str, account: str | None, note: Note) -> None:
    with s3.explained(f"take down {name}"):
        names = ResourceNames(name, "", region, head_login.account(region, account))
        if resources.remove(names, note):
            note(f"The results stay in {names.place('results/').url}")


def _bring_home(head: head_access.Head, run: dict[str, Any], force: bool, note: Note) -> None:
    folder = Path(run["folder"])
    if run["running"]:
        note(f"Stopping the sweep of {folder}. The same command resumes it.")
        head.desk.call("runs.cancel", run["run"])
        deadline = time.monotonic() + (0 if force else STOP_SECONDS)
        while (state := head.desk.call("runs.poll", run["run"], 0)) and state["outcome"] is None:
            if time.monotonic() > deadline:  # what it has stored is whole
                head.desk.call("runs.cancel", run["run"], True)
            time.sleep(1)
    if (pointer := run_pointer.pointer(folder)) and pointer.run == run["run"]:
        note(f"Fetching {folder}")
        with contextlib.closing(follow_run.Link(folder, pointer, None, head.desk)) as link:
            link.refresh(insist=False)
    elif not (head.cluster and head.cluster.aws):
        place = f"~/.local/share/vmsweep/runs/{run['run']}/out"
        note(f"The sweep of {folder} on {run['client']} stays on the head, in {place}.")
