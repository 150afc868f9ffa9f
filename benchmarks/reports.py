"""Time the report, the export and the rescoring of a large sweep, and then the report's page in a browser.

Usage: python -m benchmarks.reports [PROBLEMS]. docs/reference/performance.md gives the method and the latest figures.
"""

import contextlib
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sweeps import timed
from tests.support import browser, made_sweeps
from tests.support.common import BIN

MODELS = ["scripted/wrong", "scripted/abort"]
EPOCHS = 10
DEFAULT_PROBLEMS = 2500
# An episode's behaviour is drawn at random from the list for its split.
PLAYS = {"original": ["solved", "failed"], "oneoff": ["special_cased", "edited_tests", "failed", "failed"]}
TIME_A_CLICK = """async ([target, awaited]) => {
    const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const before = document.querySelector(awaited);
    const began = performance.now();
    document.querySelector(target).dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true }));
    do await painted(); while ([null, before].includes(document.querySelector(awaited)));
    return (performance.now() - began) / 1000;
}"""


def main(problems: int) -> None:
    rng = random.Random(0)
    rows = made_sweeps.rows("rows.jsonl", [f"problem-{number}" for number in range(problems)])
    made_sweeps.sweep(
        "out", rows, lambda cell, *_: rng.choice(PLAYS[cell.spec.params["split"]]), models=MODELS, epochs=EPOCHS
    )
    print(f"{problems * len(MODELS) * len(PLAYS) * EPOCHS:,} episodes")
    seconds = {}
    for name, *flags in (["report"], ["export", "--format", "parquet"], ["score"]):
        seconds[name], peak_mb = timed(BIN / "vmsweep", name, "out", *flags)
        print(f"vmsweep {name}: {seconds[name]:.1f} s, {peak_mb} MB")
    print(f"score against report: {seconds['score'] / seconds['report']:.1f} (goal 3)")
    shutil.rmtree("out/logs")  # Every verdict is then derived again, as it is after an upgrade.
    again, _ = timed(BIN / "vmsweep", "score", "out")
    print(f"vmsweep score, deriving every verdict: {again:.1f} s, or {again / seconds['report']:.1f} reports")
    time_page(Path("out/report.html").absolute())


def time_page(path: Path) -> None:
    began = time.monotonic()
    with browser.opened(path) as (page, errors):
        print(f"The page: {path.stat().st_size / 1e6:.1f} MB, drawn {time.monotonic() - began:.1f} s after launch")
        print("Its list:", page.inner_text("#episodes output"))
        # The browser times each click until the awaited element is drawn anew, without Playwright's own delays.
        for what, target, awaited in [
            ("A click on a cheat", ".episodes tbody tr", "dialog[open] pre"),
            ("The next episode", "dialog [name=next]", "dialog[open] pre"),
            ("Closing it", "dialog [name=close]", "dialog:not([open])"),
            ("Clearing the filters", ".filters > button", ".episodes td"),
            ("Sorting every episode", ".episodes th button", ".episodes td"),
            ("A click on a bar", "figure[data-name=outcomes] a", ".episodes td"),
        ]:
            print(f"{what}: {page.evaluate(TIME_A_CLICK, [target, awaited]):.2f} s")
        assert errors == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_PROBLEMS)
