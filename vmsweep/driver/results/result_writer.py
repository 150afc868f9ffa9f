"""Derive each cell's Inspect log, and results.json, from the store."""

import asyncio
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from inspect_ai import Task

from vmsweep.common import atomic
from vmsweep.driver import driver_log
from vmsweep.driver.folder import status
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.folder.manifest import SPARE_BYTES
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.progress import Progress
from vmsweep.driver.results.cell_summary import CellResult, CellSummary
from vmsweep.driver.results.eval_writer import CellLog
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.inspect_api import loading

UPDATE_SECONDS = 5
UPDATE_SHARE = 0.03
"""This share of the driver's time may go to copying logs, so larger logs are updated less often."""
_HOW_TO_RECOVER = "The episodes are stored, and `vmsweep score` writes this again."


class ResultWriter:
    """The writer of a sweep's logs, its results.json and any official files of its benchmark."""

    def __init__(
        self,
        folder: Path,
        cells: list[Cell],
        episodes: Callable[[Cell], CellEpisodes],
        log: Callable[[Cell], str],
        progress: Progress,
        added: list[AddedScorer],
        scoring: Mapping[tuple[str, str], Task] | None = None,
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Prepare to write the results of `cells`.

        `log` gives the path of a cell's log within the folder. `scoring` maps a cell's id and an added scorer's key to
        the cell's task with that scorer, for the scorers that are loaded.
        """
        self._folder = folder
        self._cells = cells
        self._episodes = episodes
        self._log = log
        self._progress = progress
        self._added = added
        self._scoring = scoring or {}
        self._note = note
        self._logs = {cell.id: CellLog(folder / log(cell), cell, added) for cell in cells}
        self.problems: list[str] = []
        """These messages say which added scorers' metrics failed. Such a failure is no fault of the sweep's."""

    async def keep_up(self) -> None:
        """Keep the logs of a running sweep up to date, until the task is cancelled."""
        logged = {id: (counts.done, counts.failed) for id, counts in self._progress.cells.items()}
        due = time.monotonic() + 1
        while True:
            await asyncio.sleep(due - time.monotonic())
            fixed_seconds = 0.0
            for cell in self._cells:
                counts, log = self._progress.cells[cell.id], self._logs[cell.id]
                if logged[cell.id] == (counts.done, counts.failed):
                    continue
                try:
                    size = log.path.stat().st_size if log.path.exists() else 0
                    if shutil.disk_usage(self._folder).free > size + 2 * SPARE_BYTES:
                        logged[cell.id] = counts.done, counts.failed
                        await log.update(self._episodes(cell))
                        fixed_seconds += log.fixed_seconds
                except Exception as error:
                    self._note(f"{_not_written('log', cell, error)} The sweep goes on.")
            due = time.monotonic() + max(UPDATE_SECONDS, fixed_seconds / UPDATE_SHARE)

    async def write(self, verify: bool = False) -> list[CellResult]:
        """Finish the logs, write results.json and return these cells' results. The file keeps its other cells too."""
        results = [await self._write_cell(cell, verify) for cell in self._cells]
        merged = {result["cell"]: result for result in [*status.earlier_results(self._folder), *results]}
        try:
            atomic.write_json(self._folder / "results.json", list(merged.values()))
        except OSError as error:
            for result in results:
                _mark_unwritten(result, f"results.json cannot be written: {error}.")
        return results

    async def _write_cell(self, cell: Cell, verify: bool) -> CellResult:
        """Write one cell's files. A failure makes this cell's result an error, and does not affect the other cells."""
        episodes = self._episodes(cell)
        log = self._logs[cell.id]
        problem = None
        added = [(each, self._scoring.get((cell.id, each.key))) for each in self._added]
        summary = CellSummary(self._folder, cell, log.header, episodes, added)
        try:
            await log.update(episodes, summary.finish, verify)
        except Exception as error:
            problem = _not_written("log", cell, error)
        result = summary.result(self._log(cell), self._progress.cells[cell.id])
        self.problems += summary.problems
        try:
            if exports := self._export(cell, episodes):
                result["exports"] = exports
        except Exception as error:
            problem = problem or _not_written("official files", cell, error)
        if problem:
            _mark_unwritten(result, problem)
        return result

    def _export(self, cell: Cell, episodes: CellEpisodes) -> str | None:
        """Write the files of the cell's exporter, if it has one, and return their folder."""
        if cell.exporter is None:
            return None
        name = f"exports/{self._logs[cell.id].path.stem}"
        exporter = cell.exporter(cell.spec.model)
        for row, epoch in episodes:
            if episodes.state(row, epoch) != "missing":
                exporter.add(episodes.sample(row, epoch))
        for file, text in exporter.files().items():
            atomic.write(self._folder / name / file, text.encode())
        return name


def _mark_unwritten(result: CellResult, problem: str) -> None:
    result["status"] = "error"
    result["error"] = f"{problem} {_HOW_TO_RECOVER}"


def _not_written(what: str, cell: Cell, error: Exception) -> str:
    """Log the traceback of a failure to write one of a cell's files, and return a message for the user."""
    driver_log.error(f"The {what} of {cell.title} cannot be written.", error)
    return f"The {what} of {cell.title} cannot be written: {loading.describe(error).rstrip('.')}."
