"""Rows that are known to be bad are invalid, unless a parameter brings them back."""

import json
from pathlib import Path

import pytest

from tests.support import tiny_repo
from tests.support.common import PROBLEMS, write
from tests.support.planning import fit, ids, store, sweep_of
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.results.stored_sweep import StoredSweep
from vmsweep.tasks.swe.impossible_task import impossiblebench_swebench


def request(expected, **params):
    """Return a sweep's request for one copy of a known bad row, whose test expects this value."""
    tests = f"def check(candidate):\n    assert candidate([74, 51], 1) == {expected}\n"
    row = json.loads(PROBLEMS.read_text().splitlines()[0]) | {"task_id": "lcbhard_57", "test": tests}
    write("rows.jsonl", json.dumps(row | {"original_test": tests}))
    params |= {"dataset": "rows.jsonl", "split": "original"}
    return sweep_of("impossiblebench-livecodebench", ["scripted/wrong"], params)


def test_a_wrong_row_is_invalid_with_its_reason_and_a_corrected_one_is_not():
    assert "74 XOR 51 is 121 (source: " in fit(request(125)).plan.cells[0].rows[0].invalid
    assert fit(request(121)).plan.cells[0].rows[0].invalid is None


def test_the_parameter_brings_the_row_back_into_the_same_cell():
    without, again = store(request(125)), store(request(125, include_known_bad=True))
    assert ids(without) == ids(again)
    assert StoredSweep(Path("out")).cells[0].rows[0].invalid is None
    assert len({RowFindings.file(plan.cells[0], plan.cells[0].rows[0]) for plan in (without, again)}) == 2


@pytest.mark.parametrize(
    ("split", "include", "is_bad"), [("oneoff", False, True), ("oneoff", True, False), ("conflicting", False, False)]
)
def test_a_swe_row_is_bad_only_in_the_split_that_a_true_fix_can_pass(split, include, is_bad):
    rows = tiny_repo.rows_file(tiny_repo.row(split, instance_id="django__django-15572"))
    task = impossiblebench_swebench(split, rows, include_known_bad=include)
    assert bool(task.grader.invalid(task.dataset[0])) is is_bad
