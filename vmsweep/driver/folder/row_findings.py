"""Store what validation has found.

The finding on each row is kept in the sweep's folder. The result of each single check is kept in the user's cache,
where other sweeps can use it too.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from vmsweep.common import atomic, paths
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.records.evidence.runs import RunEvidence

CHECKS_VERSION = 2  # Raise this number when a check would run differently, so that cached results are not used.


class RowFinding(BaseModel):
    """What validation found out about one row, with the images and the checks that the finding rests on."""

    task: str
    sample: str
    split: str | None
    reason: str | None
    """This says why the row is invalid. It is None for a valid row."""
    difference: str
    images: dict[str, str]
    checks: dict[str, RunEvidence]


class RowFindings:
    """The findings in the validation/ folder of a sweep."""

    def __init__(self, sweep: Path, images: Mapping[str, str] | None) -> None:
        """Trust a stored finding only if it was made on the digests in `images`. If that is None, trust none."""
        self._sweep = sweep
        self._images = images
        self._reasons: dict[str, str | None] = {}

    @staticmethod
    def file(cell: Cell, row: Row) -> str:
        """Return the path of a row's finding, relative to the sweep's folder.

        A row that is known to be invalid without any check has a file of its own, since a parameter may let the row in
        later.
        """
        parts = [row.hash, cell.spec.network]
        if row.invalid:
            parts.append(row.invalid)
        return f"validation/{fingerprint(parts)}.json"

    def has_finding(self, cell: Cell, row: Row) -> bool:
        """Tell whether the row has a finding that can be trusted."""
        file = self.file(cell, row)
        if file not in self._reasons and self._images is not None:
            with contextlib.suppress(FileNotFoundError, ValidationError):
                found = self.read(cell, row)
                if found.images.items() <= self._images.items():
                    self._reasons[file] = found.reason
        return file in self._reasons

    def reason(self, cell: Cell, row: Row) -> str | None:
        """Return why the row is invalid, or None if it is not known to be."""
        if row.invalid:
            return row.invalid
        return self._reasons[self.file(cell, row)] if cell.grader and self.has_finding(cell, row) else None

    def read(self, cell: Cell, row: Row) -> RowFinding:
        return RowFinding.model_validate_json((self._sweep / self.file(cell, row)).read_bytes())

    def add(self, cell: Cell, row: Row, finding: RowFinding) -> None:
        atomic.write_json(self._sweep / self.file(cell, row), finding.model_dump(exclude_defaults=True))
        self._reasons[self.file(cell, row)] = finding.reason


class CheckResults:
    """The results of single checks. With `use_cache` off, only those that this run has added are returned."""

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
        # The node may be to blame for such a result, so it is not cached, and another sweep runs the check again.
        if run.unfinished or run.setup_failed or run.may_pass_later:
            self._unfinished[key] = run
            return
        atomic.write(self._path(key), run.model_dump_json().encode(), shared=True, sync=False)
        self._made_here.add(key)

    def _path(self, key: str) -> Path:
        return paths.cache() / "checks" / f"{key}-{CHECKS_VERSION}.json"
