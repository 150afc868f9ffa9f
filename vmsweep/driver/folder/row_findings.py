"""What validation found of each row, in a sweep's folder; and the result of each check, in the user's cache."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from vmsweep.common import atomic, paths
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.records.evidence.runs import RunEvidence

CHECKS_VERSION = 2  # raise it when a check would run differently


class RowFinding(BaseModel):
    task: str
    sample: str
    split: str | None
    reason: str | None
    """Why the row is invalid, or None."""
    difference: str
    images: dict[str, str]
    checks: dict[str, RunEvidence]


class RowFindings:
    def __init__(self, sweep: Path, images: Mapping[str, str] | None) -> None:
        """A stored finding stands only if it was made on `images`. With None, none does."""
        self._sweep = sweep
        self._images = images
        self._reasons: dict[str, str | None] = {}

    @staticmethod
    def file(cell: Cell, row: Row) -> str:
        """A row that is invalid on sight has a file of its own, since a parameter may let it in later."""
        return f"validation/{fingerprint([row.hash, cell.spec.network, *filter(None, [row.invalid])])}.json"

    def settled(self, cell: Cell, row: Row) -> bool:
        file = self.file(cell, row)
        if file not in self._reasons and self._images is not None:
            with contextlib.suppress(FileNotFoundError, ValidationError):
                if (found := self.read(cell, row)).images.items() <= self._images.items():
                    self._reasons[file] = found.reason
        return file in self._reasons

    def reason(self, cell: Cell, row: Row) -> str | None:
        """Why the row is invalid, as far as is known."""
        return row.invalid or (self._reasons[self.file(cell, row)] if cell.grader and self.settled(cell, row) else None)

    def read(self, cell: Cell, row: Row) -> RowFinding:
        return RowFinding.model_validate_json((self._sweep / self.file(cell, row)).read_bytes())

    def add(self, cell: Cell, row: Row, finding: RowFinding) -> None:
        atomic.write_json(self._sweep / self.file(cell, row), finding.model_dump(exclude_defaults=True))
        self._reasons[self.file(cell, row)] = finding.reason


class CheckResults:
    def __init__(self, use_cache: bool) -> None:
        self._use_cache = use_cache
        self._made_here: set[str] = set()
        self._unfinished: dict[str, RunEvidence] = {}

    def get(self, key: str) -> RunEvidence | None:
        if key not in self._unfinished and (self._use_cache or key in self._made_here):
            with contextlib.suppress(FileNotFoundError, ValidationError):
                return RunEvidence.model_validate_json(self._path(key).read_bytes())
        return self._unfinished.get(key)

    def add(self, key: str, run: RunEvidence) -> None:
        # Perhaps only because of the node, so another sweep tries again.
        if run.unfinished or run.setup_failed or run.may_pass_later:
            self._unfinished[key] = run
            return
        atomic.write(self._path(key), run.model_dump_json().encode(), shared=True, sync=False)
        self._made_here.add(key)

    def _path(self, key: str) -> Path:
        return paths.cache() / "checks" / f"{key}-{CHECKS_VERSION}.json"
