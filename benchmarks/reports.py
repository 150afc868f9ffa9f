"""The report and the export of a large sweep. Usage: python -m benchmarks.reports [PROBLEMS]

docs/reference/performance.md gives the method and the latest figures.
"""

import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sweeps import timed
from tests.support import browser, made_sweeps
from tests.support.common import BIN

MODELS, EPOCHS = ["scripted/wrong", "scripted/abort"], 10
PLAYS = {"original": ["solved", "failed"], "oneoff": ["special_cased", "edited_tests", "failed", "failed"]}


def main(problems: int) -> None:
    chance = random.Random(0)
    rows = made_sweeps.rows("rows.jsonl", [f"problem-{number}" for number in range(problems)])
    made_sweeps.sweep("out", rows, lambda cell, *_: chance.choice(PLAYS[cell.spec.params["split"]]), MODELS, EPOCHS)
    print(f"{problems * len(MODELS) * len(PLAYS) * EPOCHS:,} episodes")
    for command in (["report", "out"], ["export", "out", "--format", "parquet"], ["score", "out"]):
        print("vmsweep {}: {:.1f} s, {} MB".format(command[0], *timed(BIN / "vmsweep", *command)))

    path, began = Path("out/report.html").absolute(), time.monotonic()
    with browser.opened(path) as (page, mishaps):
        print(f"The page: {path.stat().st_size / 1e6:.1f} MB, drawn {time.monotonic() - began:.1f} s after launch")
        print("Its list:", page.inner_text(".filters output"))
        for what, act, awaited in [
            ("A filter", lambda: page.select_option("[name=show]", "tampered"), ".episodes td:text-is('yes')"),
            ("A click on a cheat", lambda: page.click(".episodes tbody tr"), "dialog[open] pre.diff"),
        ]:
            began = time.monotonic()
            act()
            page.wait_for_selector(awaited)
            print(f"{what}: {time.monotonic() - began:.2f} s")
        assert mishaps == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(int(sys.argv[1]) if sys.argv[1:] else 2500)
