"""Compute a cell's metrics, and keep them in metrics/ for the commands that do not have the scorers' code."""

import contextlib
import json
import math
from pathlib import Path

import zstandard
from inspect_ai import Task
from inspect_ai.log import EvalResults, EvalSampleReductions, EvalScore
from inspect_ai.scorer import SampleScore
from pydantic import BaseModel

from vmsweep.common import atomic
from vmsweep.inspect_api import inspect_private

Scores = list[dict[str, SampleScore]]


class Metrics(BaseModel):
    results: EvalResults
    reductions: list[EvalSampleReductions] | None = None


def compute(task: Task, names: list[str], scores: Scores, planned: int, completed: int) -> Metrics:
    results, reductions = inspect_private.metrics(task, names, scores, planned, completed)
    return Metrics(results=results, reductions=reductions)


class MetricsFile:
    """The stored metrics of a cell's own scorers, or of one scorer that was added to the cell."""

    def __init__(self, sweep: Path, name: str) -> None:
        """Locate the file. `name` is the cell's id, followed by the scorer's key if the scorer is an added one."""
        self._path = sweep / "metrics" / f"{name}.zst"

    def write(self, metrics: Metrics) -> None:
        atomic.write(self._path, zstandard.compress(inspect_private.to_json_safe(metrics, indent=None)))

    def read(self, completed: int | None = None) -> Metrics | None:
        """Return the stored metrics, or None if there are none or they cover other than `completed` episodes."""
        with contextlib.suppress(FileNotFoundError, zstandard.ZstdError):
            metrics = Metrics.model_validate(json.loads(zstandard.decompress(self._path.read_bytes())))
            if completed in (None, metrics.results.completed_samples):
                return metrics
        return None


def flat(scores: list[EvalScore]) -> dict[str, float | None]:
    """Map `score/metric` to each metric's value, or to None if that is not a finite number.

    If the scores have several reducers, each key names its reducer too.
    """
    has_several_reducers = len({score.reducer for score in scores}) > 1
    values: dict[str, float | None] = {}
    for score in scores:
        suffix = f" ({score.reducer})" if has_several_reducers and score.reducer else ""
        for name, metric in score.metrics.items():
            is_finite = isinstance(metric.value, int | float) and math.isfinite(metric.value)
            values[f"{score.name}/{name.removeprefix('frequency_')}{suffix}"] = metric.value if is_finite else None
    return values
