"""What a driver is to do, and doing it: here, or on a cluster's head."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from vmsweep.cluster.rpc_server.software import Bundle
from vmsweep.driver.dispatch.startup import ConnectToRay
from vmsweep.driver.operations import run_sweep, score_again, validate_rows
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.progress import Watcher
from vmsweep.driver.settings.request import Request
from vmsweep.inspect_api import version_check
from vmsweep.records.nodes import RayCluster
from vmsweep.records.terminal import ShellOptions
from vmsweep.remote import buckets
from vmsweep.remote.run_pointer import Outcome
from vmsweep.remote.same_data import CellOutline


@dataclass(frozen=True)
class Validate:
    use_cache: bool


@dataclass(frozen=True)
class Shell:
    folder: str
    """The sweep's, on the client."""
    sandbox: str
    opening: ShellOptions


@dataclass(frozen=True)
class Order:
    request: Request
    validate: Validate | None
    outline: list[CellOutline]
    """What the client's tasks loaded, which the cluster's must load too."""
    kit: Bundle
    folder: str
    """The client's current one."""
    bucket: str | None
    address: str | None
    ours: bool
    shell: Shell | None = None


def plan(request: Request, path: Path | None) -> Plan:
    """`path`: the sweep's folder, which a request to score it again is planned from."""
    return score_again.plan(request, path) if path and request.rescores else make_plan(request)


def _halted_by(halt: threading.Event, cluster: ConnectToRay) -> ConnectToRay:
    @contextlib.contextmanager
    def connect() -> Iterator[RayCluster]:
        with cluster() as connection:
            yield replace(connection, halt=halt)

    return connect


def carry_out(
    request: Request,
    plan: Plan,
    validate: Validate | None,
    path: Path,
    bucket: str | None,
    cluster: ConnectToRay,
    watcher: Watcher,
) -> Outcome:
    version_check.require_for_sweep(request.rescores, bool(request.scorer), watcher.note)
    request, halt = replace(request, out=path), threading.Event()
    cluster = _halted_by(halt, cluster)
    with contextlib.ExitStack() as stack:
        problems = stack.enter_context(buckets.keeping(bucket, path, watcher.note, halt)) if bucket else []
        if validate:
            outcome = Outcome(rows=validate_rows.run(request, plan, cluster, watcher, validate.use_cache)[1])
        elif request.rescores:
            cells, labels, scores = score_again.run(request, path, cluster, watcher)
            outcome = Outcome(
                cells=list(map(dict, cells)), labels=labels, scores=scores.model_dump() if scores else None
            )
        else:
            results = run_sweep.run(request, plan, cluster, watcher)
            labels = [cell.label for cell in plan.cells]
            outcome = Outcome(cells=list(map(dict, results.cells)), labels=labels, stopped=results.stopped)
    outcome.unkept = problems[0] if problems else None
    return outcome
