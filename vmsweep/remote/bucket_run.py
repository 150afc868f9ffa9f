"""Carry out an operation whose folder is kept in S3, on this machine or on a cluster's head."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace

from vmsweep.driver.dispatch.pool_session import ConnectToRay
from vmsweep.driver.folder.run_pointer import RunOutcome
from vmsweep.driver.operations.carry_out import carry_out
from vmsweep.driver.operations.operation import Planned
from vmsweep.driver.progress import Watcher
from vmsweep.records.ray_cluster import RayCluster
from vmsweep.remote import buckets


def run(planned: Planned, connect: ConnectToRay, watcher: Watcher) -> RunOutcome:
    """Run the operation while its folder is copied to the bucket. It stops if another driver takes the lease."""
    assert planned.bucket
    halt = threading.Event()

    @contextlib.contextmanager
    def connect_with_halt() -> Iterator[RayCluster]:
        with connect() as cluster:
            yield replace(cluster, halt=halt)

    with buckets.syncing(planned.bucket, planned.folder, watcher.note, halt) as problems:
        outcome = carry_out(planned.operation, planned.plan, planned.folder, connect_with_halt, watcher)
    outcome.unkept = problems[0] if problems else None
    return outcome
