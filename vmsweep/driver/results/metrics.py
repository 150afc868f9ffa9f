"""A cell's metrics: computed where a scorer's code is at hand, and kept in metrics/ for the commands that lack it."""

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
    def __init__(self, sweep: Path, name: str) -> None:
        """`name`: the cell's id for its own scorers, with an added scorer's key for that one."""
        self._path = sweep / "metrics" / f"{name}.zst"

    def keep(self, metrics: Metrics) -> None:
        atomic.write(self._path, zstandard.compress(inspect_private.to_json_safe(metrics, indent=None)))

    def kept(self, completed: int | None = None) -> Metrics | None:
        """None if more episodes have been scored since."""
        with contextlib.suppress(FileNotFoundError, zstandard.ZstdError):
            metrics = Metrics.model_validate(json.loads(zstandard.decompress(self._path.read_bytes())))
            if completed in (None, metrics.results.completed_samples):
                return metrics
        return None


def flat(scores: list[EvalScore]) -> dict[str, float | None]:
    """By `score/metric`, with the reducer where there are several."""
    several = len({score.reducer for score in scores}) > 1
    return {
        f"{score.name}/{name.removeprefix('frequency_')}"
        + (f" ({score.reducer})" if several and score.reducer else ""): (
            metric.value if isinstance(metric.value, int | float) and math.isfinite(metric.value) else None
        )
        for score in scores
        for name, metric in score.metrics.items()
    }
