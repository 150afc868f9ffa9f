"""Derive each episode's sample, as its log shows it, from the store. This needs no model, API key or VM."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from inspect_ai.log import EvalError, EvalRetryError, EvalSample, resolve_sample_attachments
from inspect_ai.scorer import Score

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.grader import OUTCOME
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.results.broken_sandbox_scores import BrokenScores
from vmsweep.inspect_api import inspect_private

EpisodeState = Literal["scored", "invalid", "error", "missing"]
_INVALID = "The row is invalid: "
_MAX_EXAMPLES = 10
"""Up to this many episodes with a sound sandbox are read, to learn what kind of values each scorer gives."""


class CellEpisodes:
    """The episodes of one cell, as the store has them. Iterating gives the row and the epoch of each."""

    def __init__(
        self, cell: Cell, store: AttemptStore, findings: RowFindings, added: Sequence[AddedScorer] = ()
    ) -> None:
        self._cell = cell
        self._store = store
        self._findings = findings
        self._added = added

    def __iter__(self) -> Iterator[tuple[Row, int]]:
        return ((row, epoch) for row in self._cell.rows for epoch in range(1, self._cell.epochs + 1))

    def attempts(self, row: Row, epoch: int) -> Sequence[Attempt]:
        return self._store.attempts(self._cell.key(row, epoch))

    def state(self, row: Row, epoch: int) -> EpisodeState:
        attempts = self.attempts(row, epoch)
        if self._findings.reason(self._cell, row):
            return "invalid"
        if not attempts or not attempts[-1].final:
            return "missing"
        return "scored" if attempts[-1].status == "done" else "error"

    def added_scorer_attempt(self, added: AddedScorer, row: Row, epoch: int) -> Attempt | None:
        """Return the attempt in which an added scorer scored the episode, or None if it has not done so."""
        attempts = self._store.attempts(added.store_key(self._cell.key(row, epoch)))
        return next((attempt for attempt in attempts if attempt.status == "done"), None)

    def version(self, row: Row, epoch: int) -> str | None:
        """Return a text that changes whenever the episode's sample would, or None if it has no sample yet."""
        match self.state(row, epoch):
            case "missing":
                return None
            case "invalid":
                return fingerprint(self._findings.reason(self._cell, row))
        last = self.attempts(row, epoch)[-1]
        added = "".join(f" {each.key}" for each in self._added if self.added_scorer_attempt(each, row, epoch))
        stand_ins = self._broken_scores.key if self._needs_stand_in_scores(last) else ""
        return f"{last.number} {last.time}{added}{stand_ins}"

    def versions(self) -> Iterator[tuple[Row, int, str | None]]:
        return ((row, epoch, self.version(row, epoch)) for row, epoch in self)

    def sample(self, row: Row, epoch: int) -> EvalSample:
        """Return the episode's sample with all its scores. The episode's state must not be `missing`."""
        cell, attempts = self._cell, self.attempts(row, epoch)
        if invalid := self._findings.reason(cell, row):
            # A row may be found invalid after its episode has been paid for, and the transcript is then kept.
            sample = next(iter(self._store.evidence(cell.key(row, epoch))), None) or _blank_sample(row, epoch)
            sample.error = None
            sample.scores = {OUTCOME: Score(value="invalid", explanation=f"{_INVALID}{invalid}.")}
            return sample
        if attempts[-1].status != "done":
            return _error_sample(cell, row, attempts, self._store)
        sample, *grades = self._store.evidence(attempts[-1].key)
        if cell.grader:
            sample.scores = cell.grader.verdict(sample, grades)
        elif self._needs_stand_in_scores(attempts[-1]):
            sample.scores = self._broken_scores.of(sample, str(attempts[-1].cause))
        sample.error = None  # An error that a broken sandbox caused is the agent's doing.
        sample.error_retries = _retries(attempts)
        for attempt in filter(None, (self.added_scorer_attempt(each, row, epoch) for each in self._added)):
            addition = resolve_sample_attachments(self._store.sample(attempt), "full")
            old = sample.scores or {}
            sample.scores = old | {name: score for name, score in (addition.scores or {}).items() if name not in old}
            sample.events += addition.events
        return sample

    def broke_sandbox(self, row: Row, epoch: int) -> bool:
        """Say whether the episode counts, and its agent broke its sandbox."""
        if self.state(row, epoch) != "scored":
            return False
        return any(each.is_episode and each.status == "done" and each.cause for each in self.attempts(row, epoch))

    def _needs_stand_in_scores(self, last: Attempt) -> bool:
        """Tell whether the attempt broke its sandbox in a task that has no grader of ours to judge that."""
        return last.status == "done" and last.cause is not None and not self._cell.grader

    @functools.cached_property
    def _broken_scores(self) -> BrokenScores:
        attempts = (attempt for row, epoch in self for attempt in self.attempts(row, epoch))
        sound = (attempt for attempt in attempts if attempt.status == "done" and attempt.cause is None)
        examples = map(self._store.sample, itertools.islice(sound, _MAX_EXAMPLES))
        return BrokenScores(inspect_private.score_names(self._cell.header.eval.scorers), examples)


def metric_keys(scorer: inspect_private.EvalScorer) -> list[str]:
    """List the keys that a scorer's metrics are declared for, if its values are dictionaries."""
    groups = [scorer.metrics] if isinstance(scorer.metrics, dict) else scorer.metrics or []
    return [key for group in groups if isinstance(group, dict) for key in group]


def _error_sample(cell: Cell, row: Row, attempts: Sequence[Attempt], store: AttemptStore) -> EvalSample:
    """Return the sample of an episode that ended in an error, with the last agent's transcript if it was stored."""
    last = attempts[-1]
    agent_runs = [attempt for attempt in attempts if attempt.is_episode]
    sample = (
        store.sample(agent_runs[-1]) if agent_runs and agent_runs[-1].has_sample else _blank_sample(row, last.epoch)
    )
    message = {"grade": "Grading failed: ", "validate": "Validation failed: "}.get(last.kind, "") + str(last.cause)
    traceback = sample.error.traceback if sample.error else message
    sample.error = EvalError(message=message, traceback=traceback, traceback_ansi=traceback)
    sample.error_retries = _retries(attempts[:-1])
    # A failure of ours must not count as a score, whatever the scorers made of the episode.
    sample.scores = None
    if cell.grader:
        tampered = cell.grader.has_tampered(sample)
        sample.scores = {
            OUTCOME: Score(value="error", explanation=message, metadata={"tampered": True} if tampered else None)
        }
    return sample


def _retries(attempts: Sequence[Attempt]) -> list[EvalRetryError]:
    causes = (f"{attempt.kind} job: {attempt.cause}" for attempt in attempts if attempt.status != "done")
    return [EvalRetryError(message=cause, traceback=cause, traceback_ansi=cause) for cause in causes]


def _blank_sample(row: Row, epoch: int) -> EvalSample:
    sample = row.sample
    assert sample.id is not None
    return EvalSample(
        id=sample.id, epoch=epoch, input=sample.input, target=sample.target, metadata=sample.metadata or {}
    )
