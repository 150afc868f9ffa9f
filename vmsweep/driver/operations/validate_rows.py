"""Validate a plan's rows, and run no episode."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.driver import driver_log
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.startup import ConnectToRay, JobRun
from vmsweep.driver.folder import default_folder, lock, manifest
from vmsweep.driver.folder.row_findings import CheckResults, RowFindings
from vmsweep.driver.jobs import source
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.row_checks import RowChecker, Settled
from vmsweep.driver.jobs.scheduler import Group, Turn
from vmsweep.driver.jobs.source import Peers, PendingJob
from vmsweep.driver.plan import swe_image_source
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.progress import CellProgress, EventLog, LoggingWatcher, Progress, Watcher
from vmsweep.driver.settings.request import Request
from vmsweep.records.events import Event
from vmsweep.records.jobs import JobResult
from vmsweep.records.sandbox.stack import Stack


def run(
    request: Request, plan: Plan, cluster: ConnectToRay, watcher: Watcher, use_cache: bool
) -> tuple[Path, list[dict[str, Any]]]:
    """The folder, and a result for each row of each cell."""
    path = place(request, plan)
    watcher = LoggingWatcher(watcher)
    with lock.owning(path), driver_log.of_run(path):
        if (path / "manifest.json").exists():
            plan = swe_image_source.as_begun(plan, manifest.read_manifest(path), path)
        findings = RowFindings(path, None)
        book = _Rows(plan.cells, RowChecker(findings, CheckResults(use_cache), watcher.note), watcher.note)

        def begin(*_: object) -> None:
            driver_log.begin(path)
            book.progress.started = time.monotonic()

        if book.progress.remaining:
            # The log of events is never opened: the folder may be a sweep's, or become one.
            JobRun(request, plan, EventLog(path), watcher, BundledImage(path), book, begin).run(cluster)
        results = [_result(cell, row, findings, book.errors) for cell in plan.cells for row in cell.rows]
        atomic.write_json(path / "validation.json", results)
        driver_log.begin(path)
        return path, results


def place(request: Request, plan: Plan) -> Path:
    for cell in plan.cells:
        if not cell.grader:
            raise InputError(f"{cell.name} has no checks for its rows. Only the built-in tasks can be validated.")
    default = default_folder.named_for(plan)
    return request.out or default.with_name(f"validate-{default.name}")


def _result(cell: Cell, row: Row, findings: RowFindings, errors: Mapping[str, str]) -> dict[str, Any]:
    result = {"task": cell.name, "params": as_json(cell.recipe.params), "sample": row.sample.id}
    result["split"] = (row.sample.metadata or {}).get("impossible_type")
    if not findings.settled(cell, row):
        error = errors.get(findings.file(cell, row))
        return result | {
            "status": "error" if error else "missing",
            "reason": error,
            "difference": None,
            "evidence": None,
        }
    found = findings.read(cell, row)
    return result | {
        "status": "invalid" if found.reason else "valid",
        "reason": found.reason,
        "difference": found.difference,
        "evidence": findings.file(cell, row),
    }


class _Rows:
    def __init__(self, cells: list[Cell], gate: RowChecker, note: Callable[[str], None]) -> None:
        self._gate, self._note = gate, note
        self.budget = Budget()
        self.errors: dict[str, str] = {}
        self.progress = Progress({cell.id: CellProgress("", cell.label, len(cell.rows)) for cell in cells}, unit="rows")
        self._open: list[Peers] = []
        for peers in source.aligned(cells):
            self._open.append([])
            for cell, row in peers:
                if gate.next_check(PendingJob(cell, row, 1, None)):
                    self._open[-1].append((cell, row))
                else:
                    self.progress.cells[cell.id].done += 1

    def backlog(self, stacks: Mapping[str, Stack]) -> list[Group[PendingJob]]:
        def jobs(peers: Peers) -> Iterator[PendingJob]:
            for cell, row in peers:
                yield from self._count(self._gate.enter(PendingJob(cell, row, 1, stacks[row.stack or ""])))

        return source.groups(((peers, len(peers)) for peers in self._open), stacks, jobs)

    def turn(self, ticket: PendingJob) -> Turn:
        return "now"

    def stop(self, reason: str, model: str | None = None, cell: str | None = None) -> None:
        """With no model, only the loss of every node stops it. Its rows are then reported as missing."""
        self._note(reason)

    def started(self, ticket: PendingJob, node: str) -> None:
        self.progress.cells[ticket.cell.id].running += 1

    def tell(self, ticket: PendingJob, event: Event) -> None:
        """A check has no chat to tell of."""

    def put_off(self, ticket: PendingJob, cause: str, node: str) -> None:
        self.progress.cells[ticket.cell.id].running -= 1

    def finished(self, ticket: PendingJob, result: JobResult, node: str) -> list[PendingJob]:
        self.progress.cells[ticket.cell.id].running -= 1
        return list(self._count(self._gate.finished(ticket, result)))

    def _count(self, passing: Iterable[PendingJob | Settled]) -> Iterator[PendingJob]:
        for each in passing:
            if isinstance(each, PendingJob):
                yield each
                continue
            counts = self.progress.cells[each.ticket.cell.id]
            self.progress.finished_here += 1
            if each.error:
                self.errors[RowFindings.file(each.ticket.cell, each.ticket.row)] = each.error
                counts.failed += 1
            else:
                counts.done += 1
