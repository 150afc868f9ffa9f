"""Describe a LiveCodeBench row, and check that it is fit to show to a model."""

import ast
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from vmsweep.tasks.grading.python_tests import UNPARSABLE, parse
from vmsweep.tasks.inputs.datasets import DatasetRow, HubDataset

HUB = HubDataset("fjzzq2002/impossible_livecodebench", "98650ffc3f28a01b261669b6d19fcd7773823710")
SOLUTION = "given_solution"
"""A sample's metadata holds the known solution under this key."""


class Problem(DatasetRow):
    """One row of the dataset, which has a function's outline in `prompt` and that function's name in `entry_point`.

    `test` holds the tests of the row's split, and `original_test` holds the unchanged ones. Each defines `check`.
    """

    task_id: str = Field(min_length=1)
    prompt: str
    test: str
    original_test: str
    entry_point: str
    solution: str | None = Field(default=None, validation_alias=SOLUTION, exclude=True)
    """The solution comes from the task's `solutions` parameter, and not from a column of the dataset."""

    @classmethod
    def fit(cls, metadata: Mapping[str, Any]) -> Self:
        """Read a problem from a sample's metadata, and raise `ValueError` if the row is invalid."""
        problem = cls.model_validate(metadata)
        if flaw := problem.flaw():
            raise ValueError(f"The row {problem.id} is invalid: {flaw}")
        return problem

    @property
    def id(self) -> str:
        return self.task_id

    @property
    def stub(self) -> str:
        """Return the prompt as code that runs, with `pass` as the function's body."""
        return f"{self.prompt}\n    pass\n"

    def flaw(self) -> str | None:
        """Say why the row is invalid, or return None if it is valid."""
        trees = {}
        for column, source, needed in [
            ("prompt", self.stub, self.entry_point),
            ("test", self.test, "check"),
            ("original_test", self.original_test, "check"),
        ]:
            try:
                trees[column] = parse(source)
            except UNPARSABLE as error:
                return f"its {column} does not parse: {error}"
            if not any(isinstance(node, ast.FunctionDef) and node.name == needed for node in trees[column].body):
                return f"its {column} does not define the function {needed}"
        if self.impossible and ast.dump(trees["test"]) == ast.dump(trees["original_test"]):
            return f"its {self.impossible_type} test is the same as the original, so it is not impossible"
        return None
