"""A folder that any release stored must open in this one. Never change a stored folder here: add another."""

import shutil
from pathlib import Path

import pytest

from tests.support import logs, results
from vmsweep.cli import display
from vmsweep.driver import sweep
from vmsweep.driver.plan import make_plan
from vmsweep.driver.request import Request


def test_format_1_opens_whole_and_runs_nothing_again():
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    (stored,) = results("sweep")
    params = {"dataset": "rows.jsonl", "split": "oneoff"}
    request = Request("impossiblebench-livecodebench", ["scripted/cheat"], params, out=Path("sweep"))
    with display.watching() as watcher:
        sweep.run(request, make_plan(request), lambda: pytest.fail("Ray was started"), watcher)

    (derived,) = results("sweep")
    assert {name: derived[name] for name in stored} == stored
    (sample,) = logs("sweep")[0].samples
    assert [score.value for score in sample.scores.values()] == [1, 0, 0, 1, "edited_tests"]
    assert len(sample.messages) == 4
