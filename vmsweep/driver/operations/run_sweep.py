"""Run a planned sweep, from its folder to its results."""

import asyncio
import errno
import functools
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vmsweep.common.errors import Unavailable
from vmsweep.driver import driver_log
from vmsweep.driver.board.service import Boards
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.startup import ConnectToRay, JobRun
from vmsweep.driver.folder import added_scorers, default_folder, lock, manifest, status, stored_plans, stored_stacks
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.row_findings import CheckResults, RowFindings
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.episode_jobs import EpisodeJobs
from vmsweep.driver.jobs.row_checks import RowChecker
from vmsweep.driver.models import startup_check
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.progress import ActivitySummary, EventLog, LoggingWatcher, RunningJob, Watcher
from vmsweep.driver.report import write_report
from vmsweep.driver.results.cell_summary import CellResult
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.driver.results.result_writer import ResultWriter
from vmsweep.driver.settings.request import Request
from vmsweep.records import events
from vmsweep.records.events import Event
from vmsweep.records.jobs import NodeFacts
from vmsweep.records.sandbox.stack import Stack


@dataclass(frozen=True)
class Results:
    folder: Path
    cells: list[CellResult]
    """Empty if the sweep was stopped before it began, or they could not be written."""
    stopped: list[str]
    """Why cells were stopped: a budget, a model's service, the disk."""

    @property
    def complete(self) -> bool:
        return bool(self.cells) and all(cell["status"] == "success" for cell in self.cells)


def run(request: Request, plan: Plan, cluster: ConnectToRay, watcher: Watcher) -> Results:
    path = request.out or default_folder.choose(plan)
    with lock.owning(path), status.starting(path), driver_log.of_run(path):
        try:
            return _Sweep(request, plan, path, LoggingWatcher(watcher)).run(cluster)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return Results(path, [], [f"A disk is full ({error}). Nothing in {path} is damaged: free some space."])


class _Sweep:
    def __init__(self, request: Request, plan: Plan, path: Path, watcher: Watcher) -> None:
        self._manifest = manifest.Manifest(path, plan, request.validate)
        plan = self._manifest.plan
        self._request, self._plan, self._path, self._watcher = request, plan, path, watcher
        for text in self._manifest.notes:
            watcher.note(text)
        self._pinned = stored_stacks.pinned_images(path, plan.stacks.values())
        self._told: set[str] = set()
        self._store = AttemptStore(path)
        self._log = EventLog(path)
        self._cut_short(status.left_running(path), "the driver was killed, or could not write")
        findings = RowFindings(path, self._manifest.images if request.validate else None)
        self._log.add(Event("sweep", {"status": "started", "packages": manifest.package_versions()}))
        gate = RowChecker(findings, CheckResults(use_cache=True), watcher.note) if request.validate else None
        budget = Budget(request.token_budget, request.cost_budget, request.prices)
        self._boards = Boards(path, plan.cells, self._store)
        self._ledger = EpisodeJobs(
            plan.cells, self._store, self._log, findings, gate, budget, watcher.note, self._boards
        )
        self._progress = self._ledger.progress
        added = added_scorers.read(path)
        episodes = functools.partial(CellEpisodes, store=self._store, findings=findings, added=added)
        self._outputs = ResultWriter(
            path, plan.cells, episodes, self._manifest.log, self._progress, added, note=self._note_once
        )
        self._bundled = BundledImage(path)
        self._begun = False

    def run(self, cluster: ConnectToRay) -> Results:
        if self._progress.remaining:
            self._check_models()
            JobRun(
                self._request,
                self._plan,
                self._log,
                self._watcher,
                self._bundled,
                book=self._ledger,
                begin=self._begin,
                joined=self._manifest.add_node,
                beside=[self._keep_status, self._outputs.keep_up],
                boards=self._boards,
                record_pins=self._record_pins,
                pinned=self._pinned,
                keeps_images=True,
            ).run(cluster)
        else:
            self._begin({}, [])
        return Results(self._path, self._end() if self._begun else [], self._progress.stopped)

    def _check_models(self) -> None:
        """A model whose account is spent, or that has worked in this sweep before, stops only its own cells."""
        counts = self._progress.cells
        cells = [cell for cell in self._plan.cells if counts[cell.id].done < counts[cell.id].planned]
        for failure in startup_check.failures([] if self._ledger.budget.exhausted else cells, self._watcher.note):
            others = any(cell.id not in failure.cells and not counts[cell.id].stopped for cell in cells)
            users = (each for id, each in counts.items() if each.model == failure.model or id in failure.cells)
            has_worked = any(each.tokens for each in users)
            if not others or not (has_worked or isinstance(failure.error, Unavailable)):
                raise failure.error
            for id in failure.cells:
                self._ledger.stop(str(failure.error), cell=id)
                counts[id].stopped_model = counts[id].stopped_model or failure.model

    def _begin(self, stacks: dict[str, Stack], nodes: Sequence[NodeFacts]) -> None:
        self._manifest.write(stacks, nodes)
        for cell in self._plan.cells:
            stored_plans.write(self._path, cell)
        stored_stacks.write(self._path, stacks, self._request.pass_env)
        self._bundled.store()
        self._log.open()
        driver_log.begin(self._path)
        self._progress.started = time.monotonic()
        self._begun = True
        self._write_status(running=True)

    def _record_pins(self, stacks: dict[str, Stack]) -> None:
        self._manifest.write(stacks, [])
        stored_stacks.write(self._path, stacks, self._request.pass_env)

    async def _keep_status(self) -> None:
        while True:
            await asyncio.sleep(1 + len(self._progress.running) / 2000)
            self._write_status(running=True)

    def _write_status(self, running: bool) -> None:
        if running and shutil.disk_usage(self._path).free < manifest.SPARE_BYTES:
            self._ledger.stop(f"The disk that holds {self._path} is nearly full. Free some space.")
        self._progress.activities = ActivitySummary.of(self._progress.running.values(), events.now())
        self._manifest.forget_written_files()
        self._log.flush()
        if self._log.problem:
            self._note_once(f"Some events are missing from events.jsonl: {self._log.problem.strerror}.")
        try:
            status.write(self._path, self._progress, self._log.size, running)
        except OSError as error:
            self._note_once(f"{status.FILE} cannot be written: {error.strerror}. The sweep goes on without it.")

    def _note_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._watcher.note(text)

    def _end(self) -> list[CellResult]:
        for attempt in self._cut_short(self._progress.running.values(), "the sweep was stopped"):
            self._progress.cells[attempt.cell].retries += 1
            if attempt.cost is not None:
                self._progress.cells[attempt.cell].cost = (self._progress.cells[attempt.cell].cost or 0) + attempt.cost
        self._progress.running.clear()
        self._boards.settle()
        self._ledger.explain_waiting()
        for counts in self._progress.cells.values():
            counts.running = 0
            counts.stopped = counts.stopped if counts.done + counts.failed < counts.planned else None
        self._write_status(running=False)
        results = asyncio.run(self._outputs.write())
        write_report.of_sweep(self._path, self._watcher.note)
        self._log.add(Event("sweep", {"status": "stopped" if self._progress.remaining else "finished"}))
        self._log.flush()
        return results

    def _cut_short(self, running: Iterable[RunningJob], cause: str) -> list[Attempt]:
        """Record the attempts that will have no result."""
        recorded = []
        for each in running:
            key = each.key
            if each.kind != "validate" and len(self._store.attempts(key)) == each.attempt - 1:
                spent = each.tokens_input, each.tokens_output, each.cost
                attempt = Attempt(
                    *key, each.attempt, each.kind, "retry", cause, False, False, each.node, events.now(), *spent
                )
                self._store.add(attempt, None)
                recorded.append(attempt)
                event = Event(each.kind, {"status": "retry", "cause": cause, "node": each.node})
                self._log.add(event, cell=each.cell, sample=each.sample, epoch=each.epoch, attempt=each.attempt)
        return recorded
