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
    from vmsweep.cluster.ray_runtime import on_head
    from vmsweep.remote import buckets, orders, remote_shell, same_data

    order: orders.Order = pickle.loads((run / "order").read_bytes())
    root = os.environ[ROOT_VARIABLE] = order.kit["root"] or ""
    software.hold(root)
    os.chdir(root + order.folder)
    for_workers = keys["all"] | {ROOT_VARIABLE: root}
    cluster = functools.partial(on_head.ray, order.address, order.ours, order.kit, blobs, for_workers)
    if order.shell:
        remote_shell.serve(order.request, order.shell, root, run, cluster, teller)
        return {}
    hint = "If it reads a file outside its own folder, add --send PATH, and open it by a relative path."
    try:
        plan = same_data.require(orders.plan(order.request, run / "out"), order.outline)
    except InputError as error:
        said = str(error).replace(root, "")
        raise InputError(f"On the cluster: {said}\n{hint} For a variable, add --send-env NAME.") from None
    outcome = orders.carry_out(order.request, plan, order.validate, run / "out", order.bucket, cluster, teller)
    if order.bucket and not outcome.unkept:
        buckets.tell_outcome(order.bucket, run.name, outcome)
    return outcome.model_dump()


def main(run: Path, blobs: Path) -> None:
    node_paths.hold(run)
    keys = json.loads((run / "keys.json").read_bytes())
    os.environ.update(keys["all"] | keys["driver"], INSPECT_DISPLAY="none")
    secrets.remember_environment()
    node_paths.at_home()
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
