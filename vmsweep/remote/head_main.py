"""The driver on a cluster's head. Usage: python -m vmsweep.remote.head_main RUN BLOBS"""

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


class _Teller:
    """Leaves for the client what a display would show."""

    def __init__(self, run: Path) -> None:
        self._run, self._due = run, 0.0
        self._progress: Progress | None = None

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):
            runs.tell(self._run, secrets.redact(text))

    def update(self, progress: "Progress") -> None:
        self._progress = progress
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if progress := self._progress:
            self._due = time.monotonic() + 0.5 + len(progress.cells) / 1000
            told = {"cells": {id: dataclasses.asdict(cell) for id, cell in progress.cells.items()}}
            own = {name: getattr(progress, name) for name in ("unit", "finished_here", "nodes", "waiting")}
            own["activities"] = dataclasses.asdict(progress.activities)
            with contextlib.suppress(OSError):  # the sweep itself notices a full disk
                own["seconds"] = time.monotonic() - progress.started
                atomic.write_json(self._run / "progress.json", told | own, sync=False)


def _drive(run: Path, blobs: Path, keys: dict[str, dict[str, str]], teller: _Teller) -> dict[str, Any]:
    """Carry out the run's order, and return its outcome. The imports come late, so that their errors are reported."""
    from vmsweep.cluster.ray_runtime import on_head
    from vmsweep.driver.operations import carry_out
    from vmsweep.driver.operations.operation import Planned
    from vmsweep.remote import bucket_run, buckets, remote_shell, same_data
    from vmsweep.remote.order import Order, ServeShell

    order: Order = pickle.loads((run / "order").read_bytes())
    root = os.environ[ROOT_VARIABLE] = order.bundle["root"] or ""
    software.hold(root)
    os.chdir(root + order.client_folder)
    for_workers = keys["all"] | {ROOT_VARIABLE: root}
    connect = functools.partial(on_head.ray, order.ray_address, order.is_our_cluster, order.bundle, blobs, for_workers)
    if isinstance(order.operation, ServeShell):
        remote_shell.serve(order.operation, root, run, connect, teller)
        return {}

    folder = run / "out"
    try:
        plan = same_data.require(carry_out.plan(order.operation, folder), order.outline)
    except InputError as error:
        said = str(error).replace(root, "")
        hint = "If it reads a file outside its own folder, add --send PATH, and open it by a relative path."
        raise InputError(f"On the cluster: {said}\n{hint} For a variable, add --send-env NAME.") from None
    if not order.bucket:
        return carry_out.carry_out(order.operation, plan, folder, connect, teller).model_dump()
    outcome = bucket_run.run(Planned(order.operation, plan, folder, order.bucket), connect, teller)
    if not outcome.unkept:
        buckets.tell_outcome(order.bucket, run.name, outcome)
    return outcome.model_dump()


def main(run: Path, blobs: Path) -> None:
    node_paths.hold(run)
    keys = json.loads((run / "keys.json").read_bytes())
    os.environ.update(keys["all"] | keys["driver"], INSPECT_DISPLAY="none")
    secrets.remember_environment()
    node_paths.use_real_home()
    teller = _Teller(run)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        atomic.write_json(run / "pid", os.getpid(), sync=False)
        outcome = _drive(run, blobs, keys, teller)
    except InputError as error:
        outcome = {"error": secrets.redact(str(error)), "about": error.about}
    except KeyboardInterrupt:
        outcome = {}
    except Exception:
        outcome = {"crash": secrets.redact(traceback.format_exc())}
    teller.flush()
    atomic.write_json(run / "outcome.json", outcome)
    sys.stdout.flush()
    os._exit(0)  # a task's threads must not keep the run alive


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
