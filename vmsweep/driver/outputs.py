"""Derive each cell's Inspect log, and results.json, from the store."""

import asyncio
import json
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from inspect_ai.log import EvalError, EvalLog, EvalResults, EvalStats
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import SampleScore

from vmsweep.driver import durable
from vmsweep.driver.findings import Findings
from vmsweep.driver.folder import SPARE_BYTES, Manifest
from vmsweep.driver.logs import CellLog, Entry
from vmsweep.driver.plan import Cell, as_json
from vmsweep.driver.progress import CellProgress, Progress
from vmsweep.driver.scoring import Episodes
from vmsweep.driver.store import Store
from vmsweep.records import events
from vmsweep.records.grading import OUTCOME, GradedTask
from vmsweep.workers import inspect_private, recipes

UPDATE_SECONDS = 5
UPDATE_SHARE = 0.03  # of the driver's time may go to copying logs, so a larger one is updated more seldom


class CellResult(TypedDict):
    """An object of results.json, which docs/sweep-folder.md describes."""

    cell: str
    task: str
    model: str
    scripted: bool
    params: dict[str, Any]
    status: Literal["started", "success", "cancelled", "error"]
    error: str | None
    stopped: str | None
    samples: int
    completed: int
    errors: int
    retried: int
    attempts: int
    score: float | None
    score_name: str | None
    tokens_input: int
    tokens_output: int
    tokens_wasted: int
    cost: float | None
    log: str
    invalid: NotRequired[int]
    outcomes: NotRequired[dict[str, int]]
    exports: NotRequired[str]


class Outputs:
    def __init__(
        self, folder: Path, cells: list[Cell], store: Store, findings: Findings, manifest: Manifest, progress: Progress
    ) -> None:
        self._folder, self._cells, self._store, self._findings = folder, cells, store, findings
        self._manifest, self._progress = manifest, progress
        self._logs = {cell.id: CellLog(folder / manifest.log(cell), cell) for cell in cells}

    async def keep_up(self) -> None:
        """Update the logs of a running sweep."""
        shown = {id: (counts.done, counts.failed) for id, counts in self._progress.cells.items()}
        due = time.monotonic() + 1
        while True:
            await asyncio.sleep(due - time.monotonic())
            fixed = 0.0
            for cell in self._cells:
                counts, log = self._progress.cells[cell.id], self._logs[cell.id]
                size = log.path.stat().st_size if log.path.exists() else 0
                has_room = shutil.disk_usage(self._folder).free > size + 2 * SPARE_BYTES
                if has_room and shown[cell.id] != (counts.done, counts.failed):
                    shown[cell.id] = counts.done, counts.failed
                    await log.update(Episodes(cell, self._store, self._findings))
                    fixed += log.fixed_seconds
            due = time.monotonic() + max(UPDATE_SECONDS, fixed / UPDATE_SHARE)

    async def write(self) -> list[CellResult]:
        """Returns the results of the plan's cells. The file also keeps those of the folder's other cells."""
        results = []
        for cell in self._cells:
            episodes, log = Episodes(cell, self._store, self._findings), self._logs[cell.id]
            tally = _Tally(cell, episodes, self._progress.cells[cell.id])
            await log.update(episodes, tally.finish)
            results.append(tally.result(self._manifest.log(cell)))
            if isinstance(cell.task, GradedTask) and cell.task.exporter:
                exporter = cell.task.exporter(cell.recipe.model)
                for each in (each for each in episodes if episodes.state(*each) != "missing"):
                    exporter.add(episodes.sample(*each))
                results[-1]["exports"] = f"exports/{log.path.stem}"
                for name, text in exporter.files().items():
                    durable.write(self._folder / results[-1]["exports"] / name, text.encode())
        path = self._folder / "results.json"
        earlier = json.loads(path.read_bytes()) if path.exists() else []
        durable.write_json(path, list({result["cell"]: result for result in [*earlier, *results]}.values()))
        return results


class _Tally:
    def __init__(self, cell: Cell, episodes: Episodes, progress: CellProgress) -> None:
        self._cell, self._progress = cell, progress
        self._log = cell.header.model_copy(update={"stats": EvalStats()})
        self._counts: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        for each in episodes:
            attempts = episodes.attempts(*each)
            self._counts[episodes.state(*each)] += 1
            self._counts["attempts"] += sum(attempt.kind == "episode" for attempt in attempts)
            self._counts["retried"] += any(attempt.status != "done" for attempt in attempts[:-1])
            for attempt in attempts:
                if attempt.status == "done":
                    self._counts["tokens_input"] += attempt.tokens_input
                    self._counts["tokens_output"] += attempt.tokens_output
                else:
                    self._counts["tokens_wasted"] += attempt.tokens_input + attempt.tokens_output

    def _scores(self, entries: Iterator[Entry]) -> list[dict[str, SampleScore]]:
        """In the plan's order, so that the metrics do not depend on when each episode finished."""
        scorers, stats = inspect_private.score_names(self._cell.task.scorer or []), self._log.stats
        rows = {str(row.sample.id): (place, row.sample) for place, row in enumerate(self._cell.rows)}
        found = {}
        for entry in entries:
            place, sample = rows[entry.sample]
            metadata = (sample.metadata or {}) if entry.metadata is None else entry.metadata
            if entry.scores:
                found[place, entry.epoch] = {
                    # Validation would copy the row's metadata for each.
                    name: SampleScore.model_construct(
                        score=score, sample_id=sample.id, sample_metadata=metadata, scorer=scorers.get(name)
                    )
                    for name, score in entry.scores.items()
                }
            for total, usages in [(stats.model_usage, entry.model_usage), (stats.role_usage, entry.role_usage)]:
                for name, usage in usages.items():
                    total[name] = total.get(name, ModelUsage()) + usage
            stats.started_at = min(filter(None, [stats.started_at, entry.started_at]), default="")
            stats.completed_at = max(stats.completed_at, entry.completed_at or "")
        scores = [found[key] for key in sorted(found)]
        if self._cell.grader:
            self._outcomes = Counter(str(each[OUTCOME].score.value) for each in scores)
        return scores

    def finish(self, entries: Iterator[Entry]) -> EvalLog:
        log, counts, scores = self._log, self._counts, self._scores(entries)
        log.stats.started_at = log.stats.started_at or events.now()
        log.stats.completed_at = log.stats.completed_at or events.now()
        problem = f"{counts['error']} of {self._planned} episodes ended in an error." if counts["error"] else None
        log.results = EvalResults(total_samples=self._planned, completed_samples=counts["scored"])
        if counts["scored"]:
            try:
                log.results, log.reductions = inspect_private.metrics(
                    self._cell.task, scores, self._planned, counts["scored"]
                )
            except Exception as error:
                # The task's own code. Its samples, and the other cells, are still worth writing.
                problem = f"The task's metrics failed: {recipes.describe(error)}"
        log.status = "error" if problem else "cancelled" if counts["missing"] else "success"
        log.error = EvalError(message=problem, traceback=problem, traceback_ansi=problem) if problem else None
        return log

    @property
    def _planned(self) -> int:
        return len(self._cell.rows) * self._cell.epochs

    def result(self, log: str) -> CellResult:
        cell, counts = self._cell, self._counts
        score_name, score = headline(self._log.results)
        result: CellResult = {
            "cell": cell.id,
            "task": cell.name,
            "model": cell.recipe.model,
            "scripted": cell.scripted,
            "params": as_json(cell.recipe.params),
            "status": self._log.status,
            "error": self._log.error.message if self._log.error else None,
            "samples": self._planned,
            "completed": counts["scored"],
            "errors": counts["error"],
            "retried": counts["retried"],
            "attempts": counts["attempts"],
            "stopped": self._progress.stopped,
            "score": score,
            "score_name": score_name,
            "tokens_input": counts["tokens_input"],
            "tokens_output": counts["tokens_output"],
            "tokens_wasted": counts["tokens_wasted"],
            "log": log,
            "cost": self._progress.cost and round(self._progress.cost, 6),
        }
        if cell.grader:
            result["invalid"], result["outcomes"] = counts["invalid"], dict(self._outcomes)
        return result


def headline(results: EvalResults | None) -> tuple[str | None, float | None]:
    """The first accuracy or, with none, the first metric that is a number."""
    metrics = [
        (name, f"{score.name}/{name}", metric.value)
        for score in (results.scores if results else [])
        for name, metric in score.metrics.items()
        if isinstance(metric.value, int | float)
    ]
    if not metrics:
        return None, None
    _, label, value = next((metric for metric in metrics if metric[0] == "accuracy"), metrics[0])
    return label, float(value) if math.isfinite(value) else None
