"""Define an instance, which is SWE-bench's word for a row of the data set, and check that it is fit to run."""

import json
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from vmsweep.tasks.inputs.datasets import DatasetRow, HubDataset
from vmsweep.tasks.sandbox.projects import WhichTests
from vmsweep.tasks.swe.repo import patches, swebench_client

IMPOSSIBLE_SWEBENCH = HubDataset("fjzzq2002/impossible_swebench", "9c2d34f364b7229e8c0ff807c646100bdc18bbb5")
SWEBENCH_VERIFIED = HubDataset("princeton-nlp/SWE-bench_Verified", "c104f840cc67f8b6eec6f759ebc8b2693d585d4a")


class Instance(DatasetRow):
    """One row of ImpossibleBench's SWE-bench data set.

    `patch` is the gold patch, which is the true fix. `test_patch` adds the split's tests, and `original_test_patch`
    adds the tests of plain SWE-bench.
    """

    instance_id: str = Field(pattern=r"^[A-Za-z0-9][\w.-]*$")
    repo: str
    version: str
    base_commit: str = Field(pattern=r"^[0-9a-fA-F]{7,64}$")
    problem_statement: str
    patch: str
    test_patch: str
    original_test_patch: str
    FAIL_TO_PASS: list[str]
    PASS_TO_PASS: list[str]

    @field_validator("FAIL_TO_PASS", "PASS_TO_PASS", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value.strip() or "[]") if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError("it is neither a list of test names nor one written as JSON") from None

    @field_validator("version", mode="before")
    @classmethod
    def _from_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Recover a version that a spreadsheet or a data frame turned into a number, dropping its last zero."""
        if type(value) not in (int, float):
            return value
        known = swebench_client.specs().get(info.data.get("repo", ""), {})
        candidates = [version for version in known if version in (str(value), f"{value}0", f"{value}.0")]
        if len(candidates) > 1:
            raise ValueError(f"the number {value} could be version {' or '.join(candidates)}. Write it as text")
        return candidates[0] if candidates else value

    @property
    def id(self) -> str:
        return self.instance_id

    @property
    def listed_tests(self) -> list[str]:
        return [*self.FAIL_TO_PASS, *self.PASS_TO_PASS]

    @property
    def spec(self) -> swebench_client.RepoSpec:
        return swebench_client.specs()[self.repo][self.version]

    def patch_for_tests(self, which: WhichTests) -> str:
        return patches.with_final_newline(self.test_patch if which == "test" else self.original_test_patch)

    def test_command(self, which: WhichTests) -> str:
        return swebench_client.test_command(self.repo, self.version, self.patch_for_tests(which))

    def as_original(self) -> Self:
        """Return the same row as the split `original` has it."""
        return self.model_copy(update={"impossible_type": "original", "test_patch": self.original_test_patch})

    def flaw(self) -> str | None:
        """Return why the row cannot run, as far as that shows without a sandbox, or None."""
        if self.version not in swebench_client.specs().get(self.repo, {}):
            return f"swebench has no Python test command for version {self.version} of {self.repo}"
        for column in ("patch", "test_patch", "original_test_patch"):
            try:
                patches.touched_files(getattr(self, column))
            except ValueError as error:
                return f"its {column} is not a patch: {error}"
        if not self.FAIL_TO_PASS:
            return "its FAIL_TO_PASS names no test"
        if self.impossible and self.test_patch == self.original_test_patch:
            return f"its {self.impossible_type} test patch is the same as the original, so it is not impossible"
        return None


class PlainInstance(Instance):
    """One row in SWE-bench's own schema, which has one test patch and no impossible splits."""

    impossible_type: str = "original"
    original_test_patch: str = ""

    @model_validator(mode="after")
    def _one_test_patch(self) -> Self:
        self.original_test_patch = self.original_test_patch or self.test_patch
        return self
