"""The Python interface, which `vmsweep` offers by these names. docs/guides/describing.md has an example."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from vmsweep.cli import display, keys
from vmsweep.driver import description
from vmsweep.driver import preview as previewing
from vmsweep.driver import status as statuses
from vmsweep.driver.description import Sweep, SweepTask
from vmsweep.driver.preview import CellPreview
from vmsweep.driver.status import Status
from vmsweep.driver.sweep import Results
from vmsweep.driver.tally import CellResult
from vmsweep.records.errors import InputError
from vmsweep.remote import running
from vmsweep.remote.watching import watching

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
    """Run what the sweep's folder lacks: on its `cluster`, on the Ray that this process is connected to, or else here.

    Progress goes to standard error. Raises `InputError` for bad input or set-up, before any episode has run.
    """
    with _planning(), display.watching() as watcher:
        with display.planning():
            planned = running.plan(description.request(sweep))
        try:
            outcome = running.run(planned, watcher)
        except running.Detached as detached:
            return Results(planned.folder, [], [str(detached)])
        assert outcome
        return Results(planned.folder, cast(list[CellResult], outcome.cells), outcome.reasons)


def preview(sweep: Sweep) -> list[CellPreview]:
    """Check the sweep and count its episodes, as `--dry-run` does."""
    with _planning(), display.planning():
        planned = running.plan(description.request(sweep))
        request, note = planned.request, display.plain().note
        return previewing.cells(planned.plan, planned.folder, request.validate, note, request.cluster is None)


def status(folder: Path | str) -> Status:
    """How a sweep stands, whether or not it is running."""
    with watching(Path(folder)) as watched:
        return statuses.read(*watched)


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError("This thread has an event loop. Write: await asyncio.to_thread(vmsweep.run, sweep)")
    keys.load()
    yield
