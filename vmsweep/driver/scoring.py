"""An episode's sample as its log shows it, derived from the store. Needs no model, key or VM."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from inspect_ai.log import EvalError, EvalRetryError, EvalSample
from inspect_ai.scorer import Score, Value

from vmsweep.driver.findings import Findings
from vmsweep.driver.plan import Cell, Row
from vmsweep.driver.store import Attempt, Store
from vmsweep.records.grading import OUTCOME
from vmsweep.workers import inspect_private


@dataclass(frozen=True)
class Episode:
    state: Literal["scored", "invalid", "error", "missing"]
    attempts: Sequence[Attempt]
    sample: EvalSample | None


def episodes(cell: Cell, store: Store, findings: Findings) -> Iterator[Episode]:
    no_pass: dict[str, Value] | None = None
    for row in cell.rows:
        for epoch in range(1, cell.epochs + 1):
            attempts = store.attempts((cell.id, str(row.sample.id), epoch))
            if invalid := findings.reason(cell, row):
                sample = _blank(row, epoch)
                sample.scores = {OUTCOME: Score(value="invalid", explanation=f"The row is invalid: {invalid}.")}
                yield Episode("invalid", attempts, sample)
            elif not attempts or not attempts[-1].final:
                yield Episode("missing", attempts, None)
            elif attempts[-1].status != "done":
                yield Episode("error", attempts, _errored(cell, row, attempts, store))
            else:
                sample, *grades = store.evidence(attempts[-1].key)
                if cell.grader:
                    sample.scores = cell.grader.verdict(sample, grades)
                elif broke := attempts[-1].cause:
                    no_pass = _no_pass(cell, store) if no_pass is None else no_pass
                    reason = f"The agent broke its sandbox: {broke}."
                    sample.scores = {name: Score(value=value, explanation=reason) for name, value in no_pass.items()}
                sample.error = None  # what a broken sandbox caused is the agent's doing
                sample.error_retries = _retries(attempts)
                yield Episode("scored", attempts, sample)


def _errored(cell: Cell, row: Row, attempts: Sequence[Attempt], store: Store) -> EvalSample:
    last = attempts[-1]
    rolled = [attempt for attempt in attempts if attempt.kind == "episode"]
    sample = store.sample(rolled[-1]) if rolled and rolled[-1].has_sample else _blank(row, last.epoch)
    message = {"grade": "Grading failed: ", "validate": "Validation failed: ", "episode": ""}[last.kind] + str(
        last.cause
    )
    traceback = sample.error.traceback if sample.error else message
    sample.error = EvalError(message=message, traceback=traceback, traceback_ansi=traceback)
    sample.error_retries = _retries(attempts[:-1])
    # Whatever the scorers made of it, our failure is not a score.
    sample.scores = {OUTCOME: Score(value="error", explanation=message)} if cell.grader else None
    return sample


def _retries(attempts: Sequence[Attempt]) -> list[EvalRetryError]:
    causes = (f"{attempt.kind} job: {attempt.cause}" for attempt in attempts if attempt.status != "done")
    return [EvalRetryError(message=cause, traceback=cause, traceback_ansi=cause) for cause in causes]


def _blank(row: Row, epoch: int) -> EvalSample:
    sample = row.sample
    assert sample.id is not None
    return EvalSample(
        id=sample.id, epoch=epoch, input=sample.input, target=sample.target, metadata=sample.metadata or {}
    )


def _no_pass(cell: Cell, store: Store) -> dict[str, Value]:
    """Zeros in the shape of each scorer's values, since Inspect cannot reduce a number with a dictionary."""
    scorers = cell.task.scorer or []
    shapes = dict(zip(inspect_private.score_names(scorers), map(inspect_private.metric_keys, scorers), strict=True))
    zeros: dict[str, Value] = {name: dict.fromkeys(keys, 0) if keys else 0 for name, keys in shapes.items()}
    keys = ((cell.id, str(row.sample.id), epoch) for row in cell.rows for epoch in range(1, cell.epochs + 1))
    whole = (a for key in keys for a in store.attempts(key) if a.status == "done" and a.cause is None)
    if example := next(whole, None):
        zeros |= {name: _zero(score.value) for name, score in (store.sample(example).scores or {}).items()}
    return zeros


def _zero(value: Value) -> Value:
    if isinstance(value, Mapping):
        return dict.fromkeys(value, 0)
    if isinstance(value, str):
        return "I"
    return [0] * len(value) if isinstance(value, Sequence) else 0
