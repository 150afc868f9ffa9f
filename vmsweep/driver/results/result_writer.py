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
UPDATE_SHARE = 0.03  # of the driver's time may go to copying logs, so a larger one is updated more seldom
_AGAIN = "The episodes are stored, and `vmsweep score` writes this again."


class ResultWriter:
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
        """`scoring`: by a cell's id and an added scorer's key, the cell's task with that scorer, if it is loaded."""
        self._folder, self._cells, self._episodes, self._log = folder, cells, episodes, log
        self._progress, self._added, self._scoring = progress, added, scoring or {}
        self._note = note
        self._logs = {cell.id: CellLog(folder / log(cell), cell, added) for cell in cells}
        self.problems: list[str] = []
        """With added scorers' metrics, which are no fault of the sweep's."""

    async def keep_up(self) -> None:
        """Update the logs of a running sweep."""
        shown = {id: (counts.done, counts.failed) for id, counts in self._progress.cells.items()}
        due = time.monotonic() + 1
        while True:
            await asyncio.sleep(due - time.monotonic())
            fixed = 0.0
            for cell in self._cells:
                counts, log = self._progress.cells[cell.id], self._logs[cell.id]
                if shown[cell.id] == (counts.done, counts.failed):
                    continue
                try:
                    size = log.path.stat().st_size if log.path.exists() else 0
                    if shutil.disk_usage(self._folder).free > size + 2 * SPARE_BYTES:
                        shown[cell.id] = counts.done, counts.failed
                        await log.update(self._episodes(cell))
                        fixed += log.fixed_seconds
                except Exception as error:
                    self._note(f"{_not_written('log', cell, error)} The sweep goes on.")
            due = time.monotonic() + max(UPDATE_SECONDS, fixed / UPDATE_SHARE)

    async def write(self, afresh: bool = False) -> list[CellResult]:
        """Returns the results of the plan's cells. The file also keeps those of the folder's other cells."""
        results = [await self._write_cell(cell, afresh) for cell in self._cells]
        merged = {result["cell"]: result for result in [*status.earlier_results(self._folder), *results]}
        try:
            atomic.write_json(self._folder / "results.json", list(merged.values()))
        except OSError as error:
            for result in results:
                result["status"], result["error"] = "error", f"results.json cannot be written: {error}. {_AGAIN}"
        return results

    async def _write_cell(self, cell: Cell, afresh: bool) -> CellResult:
        """A file that cannot be written makes this cell's result an error, and costs the other cells nothing."""
        episodes, log, problem = self._episodes(cell), self._logs[cell.id], None
        added = [(each, self._scoring.get((cell.id, each.key))) for each in self._added]
        tally = CellSummary(self._folder, cell, log.header, episodes, added)
        try:
            await log.update(episodes, tally.finish, afresh)
        except Exception as error:
            problem = _not_written("log", cell, error)
        result = tally.result(self._log(cell), self._progress.cells[cell.id])
        self.problems += tally.problems
        try:
            if exports := self._export(cell, episodes):
                result["exports"] = exports
        except Exception as error:
            problem = problem or _not_written("official files", cell, error)
        if problem:
            result["status"], result["error"] = "error", f"{problem} {_AGAIN}"
        return result

    def _export(self, cell: Cell, episodes: CellEpisodes) -> str | None:
        """Write SWE-bench's official files, if the cell has them, and return their folder."""
        if cell.exporter is None:
            return None
        name, exporter = f"exports/{self._logs[cell.id].path.stem}", cell.exporter(cell.spec.model)
        for each in (each for each in episodes if episodes.state(*each) != "missing"):
            exporter.add(episodes.sample(*each))
        for file, text in exporter.files().items():
            atomic.write(self._folder / name / file, text.encode())
        return name


def _not_written(what: str, cell: Cell, error: Exception) -> str:
    driver_log.error(f"The {what} of {cell.title} cannot be written.", error)
    return f"The {what} of {cell.title} cannot be written: {loading.describe(error).rstrip('.')}."
