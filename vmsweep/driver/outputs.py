"""Derive each cell's Inspect log, and results.json, from the store."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalError, EvalLog, EvalResults, EvalSample, EvalStats
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import SampleScore

from vmsweep.driver import durable, scoring
from vmsweep.driver.findings import Findings
from vmsweep.driver.folder import Manifest
from vmsweep.driver.plan import Cell, as_json
from vmsweep.driver.store import Store
from vmsweep.records import events
from vmsweep.records.grading import OUTCOME, GradedTask
from vmsweep.workers import inspect_private, recipes


async def write(
    folder: Path, cells: list[Cell], store: Store, findings: Findings, manifest: Manifest
) -> list[dict[str, Any]]:
    """Returns the results of `cells`. The file also keeps those of the folder's other cells."""
    results = []
    for cell in cells:
        path = folder / manifest.log(cell)
        path.parent.mkdir(exist_ok=True)
        tally = _Tally(cell)
        with durable.replacing(path) as draft:
            await inspect_private.write_log(draft, cell.header, tally.count(store, findings), tally.finish)
        results.append(tally.result() | {"log": manifest.log(cell)})
        if tally.exporter:
            results[-1]["exports"] = f"exports/{path.stem}"
            for name, text in tally.exporter.files().items():
                durable.write(folder / results[-1]["exports"] / name, text.encode())
    path = folder / "results.json"
    earlier = json.loads(path.read_bytes()) if path.exists() else []
    durable.write_json(path, list({result["cell"]: result for result in [*earlier, *results]}.values()))
    return results


class _Tally:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._log = cell.header.model_copy(update={"stats": EvalStats()})
        self._counts: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._scores: list[dict[str, SampleScore]] = []
        make = cell.task.exporter if isinstance(cell.task, GradedTask) else None
        self.exporter = make(cell.recipe.model) if make else None

    def count(self, store: Store, findings: Findings) -> Iterator[EvalSample]:
        """The log's samples, tallied as they pass."""
        scorers = inspect_private.score_names(self._cell.task.scorer or [])
        stats = self._log.stats
        for episode in scoring.episodes(self._cell, store, findings):
            self._counts[episode.state] += 1
            self._counts["retried"] += any(attempt.status != "done" for attempt in episode.attempts[:-1])
            for attempt in episode.attempts:
                if attempt.status == "done":
                    self._counts.update(tokens_input=attempt.tokens_input, tokens_output=attempt.tokens_output)
                else:
                    self._counts["tokens_wasted"] += attempt.tokens_input + attempt.tokens_output
            if (sample := episode.sample) is None:
                continue
            if self.exporter:
                self.exporter.add(sample)
            if sample.scores:
                self._scores.append(
                    {
                        name: SampleScore(
                            score=score,
                            sample_id=sample.id,
                            sample_metadata=sample.metadata,
                            scorer=scorers.get(name),
                        )
                        for name, score in sample.scores.items()
                    }
                )
                if self._cell.grader:
                    self._outcomes[str(sample.scores[OUTCOME].value)] += 1
            for total, usages in [
                (stats.model_usage, sample.model_usage),
                (stats.role_usage, sample.role_usage),
            ]:
                for name, usage in usages.items():
                    total[name] = total.get(name, ModelUsage()) + usage
            stats.started_at = min(filter(None, [stats.started_at, sample.started_at]), default="")
            stats.completed_at = max(stats.completed_at, sample.completed_at or "")
            yield sample

    def finish(self) -> EvalLog:
        log, counts = self._log, self._counts
        log.stats.started_at = log.stats.started_at or events.now()
        log.stats.completed_at = log.stats.completed_at or events.now()
        problem = f"{counts['error']} of {self._planned} episodes ended in an error." if counts["error"] else None
        log.results = EvalResults(total_samples=self._planned, completed_samples=counts["scored"])
        if counts["scored"]:
            try:
                log.results, log.reductions = inspect_private.metrics(
                    self._cell.task, self._scores, self._planned, counts["scored"]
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

    def result(self) -> dict[str, Any]:
        cell, counts = self._cell, self._counts
        score_name, score = headline(self._log.results)
        result = {
            "cell": cell.id,
            "task": cell.name,
            "model": cell.recipe.model,
            "scripted": cell.scripted,
            "params": as_json(cell.recipe.params),
            "status": self._log.status,
            "error": self._log.error and self._log.error.message,
            "samples": self._planned,
            "completed": counts["scored"],
            "errors": counts["error"],
            "retried": counts["retried"],
            "score": score,
            "score_name": score_name,
            **{name: counts[name] for name in ("tokens_input", "tokens_output", "tokens_wasted")},
        }
        return result | ({"invalid": counts["invalid"], "outcomes": dict(self._outcomes)} if cell.grader else {})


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
