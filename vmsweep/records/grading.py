"""What a task offers the driver if its episodes are graded in fresh VMs and scored centrally."""

from collections.abc import Sequence
from typing import Any, Protocol

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.scorer import Score, Scorer
from inspect_ai.solver import Solver

OUTCOME = "outcome"
"""The name of the score that holds an episode's label."""


class Grader(Protocol):
    """Every method but `solver` is a pure function, and runs on the driver."""

    def scorers(self) -> list[Scorer]:
        """The names and metrics of the scores that `verdict` gives."""

    def invalid(self, sample: Sample) -> str | None:
        """Why no model should be shown this row."""

    def next_grade(self, episode: EvalSample, grades: Sequence[EvalSample]) -> Sample | None:
        """The next grade job's input, or None when the evidence is complete."""

    def solver(self) -> Solver:
        """What a grade job runs, in a fresh copy of the episode's sandbox. It leaves evidence in the store."""

    def verdict(self, episode: EvalSample, grades: Sequence[EvalSample]) -> dict[str, Score]: ...


class GradedTask(Task):
    def __init__(self, grader: Grader, **options: Any) -> None:
        super().__init__(**options)
        self.grader = grader
