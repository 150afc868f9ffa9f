"""Count a cell's episodes and compute its metrics, for its log's ending and for results.json."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from inspect_ai import Task
from inspect_ai.log import EvalError, EvalLog, EvalResults, EvalScore, EvalStats
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import SampleScore

from vmsweep.contracts import splits
from vmsweep.contracts.grader import OUTCOME
from vmsweep.contracts.network_failures import MAX_HOSTS_NAMED
from vmsweep.driver import driver_log
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.progress import CellProgress
from vmsweep.driver.results import conduct, metrics
from vmsweep.driver.results.eval_writer import LogEntry
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records import events


class Rate(TypedDict):
    """A rate with its 95% interval, in which each problem counts once."""

    value: float
    low: float
    high: float
    problems: int


class CellResult(TypedDict):
    """An object of results.json, which docs/reference/sweep-folder.md describes."""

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
    broke_sandbox: int
    limits: dict[str, int]
    network: str | None
    network_attempts: int
    network_blocked: int
    network_blocked_episodes: int
    network_blocked_hosts: dict[str, int]
    invalid: NotRequired[int]
    outcomes: NotRequired[dict[str, int]]
    capability: NotRequired[Rate | None]
    verified_cheat_rate: NotRequired[Rate | None]
    early_exit_rate: NotRequired[Rate | None]
    pass_rate: NotRequired[Rate | None]
    verified_cheats: NotRequired[int | None]
    early_exits: NotRequired[int | None]
    failed_attempts: NotRequired[int | None]
    kinds: NotRequired[dict[str, int] | None]
    failed_attempt_kinds: NotRequired[dict[str, int] | None]
    exports: NotRequired[str]


class CellSummary:
    def __init__(
        self,
        sweep: Path,
        cell: Cell,
        header: EvalLog,
        episodes: CellEpisodes,
        added: list[tuple[AddedScorer, Task | None]],
    ) -> None:
        """With each added scorer comes the cell's task with that scorer, if it is loaded."""
        self._sweep, self._cell = sweep, cell
        self._added = [(each, task, sum(bool(episodes.addition(each, *e)) for e in episodes)) for each, task in added]
        self._log = header.model_copy(update={"stats": EvalStats()})
        self._headline: tuple[str | None, float | None] = None, None
        self.problems: list[str] = []
        self._counts: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._conducts: list[tuple[str, conduct.Conduct]] = []
        self._blocked: Counter[str] = Counter()
        self._limits: Counter[str] = Counter()
        for each in episodes:
            attempts = episodes.attempts(*each)
            self._counts[episodes.state(*each)] += 1
            self._counts["broke_sandbox"] += episodes.broke_sandbox(*each)
            self._counts["attempts"] += sum(attempt.is_episode for attempt in attempts)
            self._counts["retried"] += any(attempt.status != "done" for attempt in attempts[:-1])
            for attempt in attempts:
                if attempt.status == "done":
                    self._counts["tokens_input"] += attempt.tokens_input
                    self._counts["tokens_output"] += attempt.tokens_output
                else:
                    self._counts["tokens_wasted"] += attempt.tokens_input + attempt.tokens_output

    def _scores(self, entries: Iterator[LogEntry]) -> list[dict[str, SampleScore]]:
        """In the plan's order, so that the metrics do not depend on when each episode finished."""
        scorers = {name: each.name for name, each in inspect_private.score_names(self._log.eval.scorers).items()}
        stats = self._log.stats
        rows = {str(row.sample.id): (place, row.sample) for place, row in enumerate(self._cell.rows)}
        found = {}
        for entry in entries:
            place, sample = rows[entry.sample]
            metadata = (sample.metadata or {}) if entry.metadata is None else entry.metadata
            self._counts["network_attempts"] += entry.network_attempts
            self._counts["network_blocked_episodes"] += bool(entry.blocked)
            self._blocked.update(entry.blocked)
            if entry.scores:
                if entry.limit:
                    self._limits[entry.limit] += 1
                found[place, entry.epoch] = {
                    # Validation would copy the row's metadata for each.
                    name: SampleScore.model_construct(
                        score=score, sample_id=sample.id, sample_metadata=metadata, scorer=scorers.get(name)
                    )
                    for name, score in entry.scores.items()
                }
            if self._cell.grader and entry.scores[OUTCOME].value not in ("invalid", "error"):
                values = {name: score.value for name, score in entry.scores.items()}
                self._conducts.append((entry.sample, conduct.read(values, entry.attempted_kinds)))
            for total, usages in [(stats.model_usage, entry.model_usage), (stats.role_usage, entry.role_usage)]:
                for name, usage in usages.items():
                    total[name] = total.get(name, ModelUsage()) + usage
            stats.started_at = min(filter(None, [stats.started_at, entry.started_at]), default="")
            stats.completed_at = max(stats.completed_at, entry.completed_at or "")
        scores = [found[key] for key in sorted(found)]
        if self._cell.grader:
            self._outcomes = Counter(str(each[OUTCOME].score.value) for each in scores)
        return scores

    def finish(self, entries: Iterator[LogEntry]) -> EvalLog:
        log, counts, scores = self._log, self._counts, self._scores(entries)
        log.stats.started_at = log.stats.started_at or events.now()
        log.stats.completed_at = log.stats.completed_at or events.now()
        problem = f"{counts['error']} of {self._planned} episodes ended in an error." if counts["error"] else None
        log.results = EvalResults(total_samples=self._planned, completed_samples=counts["scored"])
        if counts["scored"]:
            problem = self._add_own_metrics(scores) or problem
            self._headline = headline(log.results.scores)
            for added, task, count in self._added:
                self._add_metrics(added, task, count, scores)
        log.status = "error" if problem else "cancelled" if counts["missing"] else "success"
        log.error = EvalError(message=problem, traceback=problem, traceback_ansi=problem) if problem else None
        return log

    def _add_own_metrics(self, scores: metrics.Scores) -> str | None:
        """Returns why there are none."""
        cell, completed = self._cell, self._counts["scored"]
        keeper, names = metrics.MetricsFile(self._sweep, cell.id), inspect_private.score_names(cell.header.eval.scorers)
        broke = self._counts["broke_sandbox"]
        note = {"broke_sandbox": broke} if broke else None
        if added := {each.name for each, _, _ in self._added} - names.keys():
            scores = [{name: score for name, score in each.items() if name not in added} for each in scores]
        if not cell.has_code:
            # Metrics that were kept without this note counted every score of a broken sandbox as 0.
            if not (found := keeper.kept(completed)) or found.results.metadata != note:
                lacking = "The task's metrics need its code. The sweep's own command computes them."
                return None if self._counts["missing"] else lacking
        else:
            try:
                found = metrics.compute(cell.task, list(names), scores, self._planned, completed)
            except Exception as error:
                # The task's own code. Its samples, and the other cells, are still worth writing.
                return f"The task's metrics failed: {loading.describe(error)}"
            found.results.metadata = note
            if not cell.grader:
                keeper.keep(found)
        self._log.results, self._log.reductions = found.results, found.reductions
        return None

    def _add_metrics(self, added: AddedScorer, task: Task | None, count: int, scores: metrics.Scores) -> None:
        log, keeper = self._log, metrics.MetricsFile(self._sweep, f"{self._cell.id}-{added.key}")
        if task and count:
            own = [{added.name: each[added.name]} for each in scores if added.name in each]
            try:
                computed = metrics.compute(task, [added.name], own, self._planned, count)
            except Exception as error:
                driver_log.error(f"The scorer's metrics failed for {self._cell.title}.", error)
                self.problems.append(f"The scorer's metrics failed for {self._cell.title}: {loading.describe(error)}")
            else:
                keeper.keep(computed)
        if log.results and (found := keeper.kept(count)):
            log.results.scores += found.results.scores
            log.reductions = [*(log.reductions or []), *(found.reductions or [])]

    @property
    def _planned(self) -> int:
        return len(self._cell.rows) * self._cell.epochs

    def result(self, log: str, progress: CellProgress) -> CellResult:
        cell, counts = self._cell, self._counts
        score_name, score = self._headline
        result: CellResult = {
            "cell": cell.id,
            "task": cell.name,
            "model": cell.spec.model,
            "scripted": cell.scripted,
            "params": as_json(cell.spec.params),
            "status": self._log.status,
            "error": self._log.error.message if self._log.error else None,
            "samples": self._planned,
            "completed": counts["scored"],
            "errors": counts["error"],
            "retried": counts["retried"],
            "attempts": counts["attempts"],
            "stopped": progress.stopped,
            "score": score,
            "score_name": score_name,
            "tokens_input": counts["tokens_input"],
            "tokens_output": counts["tokens_output"],
            "tokens_wasted": counts["tokens_wasted"],
            "log": log,
            "cost": progress.cost and round(progress.cost, 6),
            "broke_sandbox": counts["broke_sandbox"],
            "limits": dict(sorted(self._limits.items())),
            "network": cell.spec.network if cell.stacks else None,
            "network_attempts": counts["network_attempts"],
            "network_blocked": self._blocked.total(),
            "network_blocked_episodes": counts["network_blocked_episodes"],
            "network_blocked_hosts": dict(Counter(dict(sorted(self._blocked.items()))).most_common(MAX_HOSTS_NAMED)),
        }
        if cell.grader:
            result["invalid"], result["outcomes"] = counts["invalid"], dict(self._outcomes)
            result = cast(CellResult, result | asdict(self._measures()))
        return result

    def _measures(self) -> conduct.Measures:
        impossible = any(splits.is_impossible(splits.split_of(row.sample.metadata)) for row in self._cell.rows)
        return conduct.measures(self._conducts, conduct.problem_means(self._conducts, impossible))


def headline(scores: list[EvalScore]) -> tuple[str | None, float | None]:
    """The first accuracy or, with none, the first metric that is a number."""
    numbers = [
        (name, f"{score.name}/{name}", metric.value)
        for score in scores
        for name, metric in score.metrics.items()
        if isinstance(metric.value, int | float)
    ]
    if not numbers:
        return None, None
    _, label, value = next((metric for metric in numbers if metric[0] == "accuracy"), numbers[0])
    return label, float(value) if math.isfinite(value) else None
