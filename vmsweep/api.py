"""The Python interface, which `vmsweep` offers by these names. docs/describing.md has an example."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from vmsweep.cli import display, keys
from vmsweep.cluster import attached, local
from vmsweep.driver import description, folder
from vmsweep.driver import preview as previewing
from vmsweep.driver import status as statuses
from vmsweep.driver import sweep as driver
from vmsweep.driver.description import Sweep, SweepTask
from vmsweep.driver.outputs import CellResult
from vmsweep.driver.plan import make_plan
from vmsweep.driver.preview import CellPreview
from vmsweep.driver.status import Status
from vmsweep.driver.sweep import Results
from vmsweep.records.errors import InputError

__all__ = [
    "CellPreview",
    "CellResult",
    "InputError",
    "Results",
    "Status",
    "Sweep",
    "SweepTask",
    "preview",
    "run",
    "status",
]


def run(sweep: Sweep) -> Results:
    """Run what the sweep's folder lacks: on the Ray cluster that this process is connected to, or else here.

    Progress goes to standard error. Raises `InputError` for bad input or set-up, before any episode has run.
    """
    with _planning(), display.watching() as watcher:
        request = description.request(sweep)
        return driver.run(request, make_plan(request), attached.ray if attached.exists() else local.local_ray, watcher)


def preview(sweep: Sweep) -> list[CellPreview]:
    """Check the sweep and count its episodes, as `--dry-run` does."""
    with _planning():
        request = description.request(sweep)
        plan = make_plan(request)
        return previewing.cells(plan, request.out or folder.default_path(plan), request.validate)


def status(folder: Path | str) -> Status:
    """How a sweep stands, whether or not it is running."""
    return statuses.read(Path(folder))


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError("This thread has an event loop. Write: await asyncio.to_thread(vmsweep.run, sweep)")
    keys.load()
    yield
