"""Run the driver on a cluster's head. Usage: python -m vmsweep.remote.head_main RUN BLOBS

The head's RPC server starts this program. RUN is the folder in which the program finds its order and leaves its
progress and outcome. BLOBS is the folder of the files that the client has uploaded.
"""

import contextlib
import dataclasses
import functools
import json
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vmsweep.cluster.rpc_server import node_paths, runs, software
from vmsweep.common import atomic, secrets
from vmsweep.common.errors import InputError
from vmsweep.common.paths import ROOT_VARIABLE

if TYPE_CHECKING:
    from vmsweep.driver.progress import Progress


class _ProgressWriter:
    """This watcher writes the run's notes and progress to files, from which the client shows them."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._due = 0.0
        self._progress: Progress | None = None

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):
            runs.tell(self._run, secrets.redact(text))

    def update(self, progress: "Progress") -> None:
        self._progress = progress
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        progress = self._progress
        if not progress:
            return
        # The file grows with the number of cells, so a large sweep writes it less often.
        self._due = time.monotonic() + 0.5 + len(progress.cells) / 1000
        state = {
            "cells": {id: dataclasses.asdict(cell) for id, cell in progress.cells.items()},
            "unit": progress.unit,
            "finished_here": progress.finished_here,
            "nodes": progress.nodes,
            "waiting": progress.waiting,
            "activities": dataclasses.asdict(progress.activities),
            "seconds": time.monotonic() - progress.started,
        }
        with contextlib.suppress(OSError):  # The sweep itself notices a full disk.
            atomic.write_json(self._run / "progress.json", state, sync=False)


def _drive(run: Path, blobs: Path, keys: dict[str, dict[str, str]], watcher: _ProgressWriter) -> dict[str, Any]:
    """Carry out the run's order, and return its outcome. The imports come late, so that their errors are reported."""
    from vmsweep.cluster.ray_runtime import on_head
    from vmsweep.driver.operations import carry_out
    from vmsweep.driver.operations.operation import Planned
    from vmsweep.remote import bucket_run, buckets, remote_shell, same_data
    from vmsweep.remote.order import Order, ServeShell

    order: Order = pickle.loads((run / "order").read_bytes())
    root = order.bundle["root"] or ""
    os.environ[ROOT_VARIABLE] = root
    software.hold(root)
    os.chdir(root + order.client_folder)
    for_workers = keys["all"] | {ROOT_VARIABLE: root}
    connect = functools.partial(on_head.ray, order.ray_address, order.is_our_cluster, order.bundle, blobs, for_workers)
    if isinstance(order.operation, ServeShell):
        remote_shell.serve(order.operation, root, run, connect, watcher)
        return {}

    folder = run / "out"
    try:
        plan = same_data.require(carry_out.plan(order.operation, folder), order.outline)
    except InputError as error:
        message = str(error).replace(root, "")
        hint = "If it reads a file outside its own folder, add --send PATH, and open it by a relative path."
        raise InputError(f"On the cluster: {message}\n{hint} For a variable, add --send-env NAME.") from None
    if not order.bucket:
        return carry_out.carry_out(order.operation, plan, folder, connect, watcher).model_dump()
    outcome = bucket_run.run(Planned(order.operation, plan, folder, order.bucket), connect, watcher)
    if not outcome.unkept:
        buckets.store_outcome(order.bucket, run.name, outcome)
    return outcome.model_dump()


def main(run: Path, blobs: Path) -> None:
    """Carry out the order, and write outcome.json however that ends. SIGTERM stops the sweep as Ctrl-C would."""
    node_paths.hold(run)
    keys = json.loads((run / "keys.json").read_bytes())
    os.environ.update(keys["all"] | keys["driver"], INSPECT_DISPLAY="none")
    secrets.remember_environment()
    node_paths.use_real_home()
    watcher = _ProgressWriter(run)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        atomic.write_json(run / "pid", os.getpid(), sync=False)
        outcome = _drive(run, blobs, keys, watcher)
    except InputError as error:
        outcome = {"error": secrets.redact(str(error)), "about": error.about}
    except KeyboardInterrupt:
        outcome = {}
    except Exception:
        outcome = {"crash": secrets.redact(traceback.format_exc())}
    watcher.flush()
    atomic.write_json(run / "outcome.json", outcome)
    sys.stdout.flush()
    os._exit(0)  # A task's threads must not keep the run alive.


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
