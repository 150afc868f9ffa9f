"""What a task offers the driver if its rows are validated, and its episodes graded, in fresh VMs."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.scorer import Score, Scorer
from inspect_ai.solver import Solver

from vmsweep.records.board import BoardTerms
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.records.sandbox.stack import TaskFiles

OUTCOME = "outcome"
"""The name of the score that holds an episode's label."""


@dataclass(frozen=True)
class RowCheck:
    """One run that validation needs. Rows whose checks have equal jobs share the result."""

    name: str
    job: Sample


RowChecks = Generator[RowCheck, RunEvidence, str | None]
"""Yields each check, is sent its result, and returns why the row is invalid, if it is.

It raises `CutOff` if a check failed for lack of the network, which says nothing about the row.
"""


class Grader(Protocol):
    """Every method but `solver` is a pure function, and runs on the driver."""

    def scorers(self) -> list[Scorer]:
        """The names and metrics of the scores that `verdict` gives."""

    def invalid(self, sample: Sample) -> str | None:
        """Why no model should be shown this row, as far as can be told without running it."""

    def validate(self, sample: Sample) -> RowChecks: ...

    def difference(self, sample: Sample) -> str:
        """Between the row's original tests and its own."""

    def next_grade(self, episode: EvalSample, grades: Sequence[EvalSample]) -> Sample | None:
        """The next grade job's input, or None when the evidence is complete."""

    def solver(self) -> Solver:
        """What a grade job or a check runs, in a fresh copy of the row's sandbox. It leaves evidence in the store."""

    def verdict(self, episode: EvalSample, grades: Sequence[EvalSample]) -> dict[str, Score]: ...


class Exporter(Protocol):
    """Makes further files of a cell's results."""

    def add(self, sample: EvalSample) -> None: ...

    def files(self) -> dict[str, str]: ...


class GradedTask(Task):
    def __init__(
        self,
        grader: Grader,
        *,
        vms: int = 1,
        exporter: Callable[[str], Exporter] | None = None,
        board: BoardTerms | None = None,
        files: Sequence[TaskFiles | Path] = (),
        timed: bool = False,
        continues: Sequence[int] = (),
        **options: Any,
    ) -> None:
        """`vms`: how many an episode may have at once. `exporter` is given the cell's model.
        `files`: what it reads, and so a cluster needs. `timed`: its samples have time limits of their own.
        `continues`: its earlier versions, from which it differs only by mended faults, so that their cells resume.
        """
        super().__init__(**options)
        self.grader = grader
        self.vms = vms
        self.exporter = exporter
        self.board = board
        self.files = files
        self.timed = timed
        self.continues = continues
