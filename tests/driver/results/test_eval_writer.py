"""Test that a cell's log follows its store by being added to, and is made anew only if it is lost or damaged."""

import asyncio
import zipfile
from pathlib import Path

import pytest
from inspect_ai.log import EvalSample, read_eval_log, read_eval_log_sample_summaries
from inspect_ai.scorer import Score

from tests.support.common import TASKS
from tests.support.planning import sweep_of
from vmsweep.common.errors import InputError
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.manifest import Manifest
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.progress import CellProgress, Progress
from vmsweep.driver.results.eval_writer import CellLog
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.driver.results.result_writer import ResultWriter
from vmsweep.inspect_api import inspect_private
from vmsweep.records import events

HERE = Path()


def plan(task=f"{TASKS}@chatty"):
    return make_plan(sweep_of(task, ["scripted/honest"]))


class Folder:
    """A sweep's folder with one cell, to whose store a test adds made-up attempts."""

    def __init__(self, planned=None):
        planned = planned or plan()
        (self.cell,) = planned.cells
        self.store = AttemptStore(HERE)
        self.manifest = Manifest(HERE, planned)
        self.manifest.write({}, [])
        self.log = Path(self.manifest.log(self.cell))

    def add(self, id, status="done", value=1):
        key = self.cell.id, str(id), 1
        scores = {"always_right": Score(value=value)}
        number = len(self.store.attempts(key)) + 1
        cause = None if status == "done" else "a fault"
        sample = EvalSample(id=id, epoch=1, input=self.cell.rows[id - 1].sample.input, target="", scores=scores)
        attempt = Attempt(
            *key,
            number=number,
            kind="episode",
            status=status,
            cause=cause,
            final=status != "retry",
            has_sample=True,
            node="node",
            time=events.now(),
            tokens_input=1,
            tokens_output=1,
        )
        self.store.add(attempt, inspect_private.pack(sample))

    def episodes(self, cell):
        return CellEpisodes(cell, self.store, RowFindings(HERE, None))

    def update(self):
        asyncio.run(CellLog(self.log, self.cell, []).update(self.episodes(self.cell)))
        return self.read()

    def finish(self):
        progress = Progress({self.cell.id: CellProgress("", "", 4)})
        writer = ResultWriter(HERE, [self.cell], self.episodes, self.manifest.log, progress, [])
        (result,) = asyncio.run(writer.write())
        return self.read(), result["score"]

    def read(self):
        log = read_eval_log(self.log)
        return log.status, {sample.id: "error" if sample.error else "scored" for sample in log.samples}


def test_a_log_follows_its_store_through_errors_and_resumes(monkeypatch):
    folder = Folder()
    folder.add(1)
    folder.add(2, "error")
    folder.add(3, "error")
    assert folder.update() == ("started", {1: "scored", 2: "error", 3: "error"})
    assert folder.finish() == (("error", {1: "scored", 2: "error", 3: "error"}), 1)

    samples_read = []
    read_sample = AttemptStore.sample

    def note_and_read(store, attempt):
        samples_read.append(attempt.sample)
        return read_sample(store, attempt)

    monkeypatch.setattr(AttemptStore, "sample", note_and_read)
    folder.add(2, value=0)
    folder.add(3, "retry")
    assert folder.update() == ("started", {1: "scored", 2: "scored"})
    assert folder.finish() == (("cancelled", {1: "scored", 2: "scored"}), 0.5)
    assert [(each.id, each.error) for each in read_eval_log_sample_summaries(folder.log)] == [(1, None), (2, None)]
    assert samples_read == ["2"]
    size = folder.log.stat().st_size
    folder.finish()
    assert abs(folder.log.stat().st_size - size) < 100
    assert zipfile.ZipFile(folder.log).testzip() is None


def test_a_score_that_is_not_a_number_is_left_out_of_the_metrics():
    folder = Folder()
    folder.add(1)
    folder.add(2, value=float("nan"))
    assert folder.finish() == (("cancelled", {1: "scored", 2: "scored"}), 1)


@pytest.mark.parametrize("damage", [Path.unlink, lambda log: log.write_bytes(log.read_bytes()[:-50])])
def test_a_lost_or_damaged_log_is_made_again(damage):
    folder = Folder()
    folder.add(1)
    folder.finish()
    damage(folder.log)
    assert folder.finish() == (("cancelled", {1: "scored"}), 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Sample {number}.", "Sample {number}!", "input was 'Sample 0.', and is 'Sample 0!'"),
        ("take_turns(turns, seconds), s", "take_turns(2, seconds), s", "plan.steps.0.params.turns was '1', and is '2'"),
    ],
)
def test_a_refused_resume_says_what_differs(old, new, message):
    Path("mine.py").write_text(TASKS.read_text())
    folder = Folder(plan("mine.py@chatty"))
    folder.add(1)
    folder.finish()
    # The newline changes the file's size. Python reuses its bytecode if the size and the time in seconds are the same.
    Path("mine.py").write_text(TASKS.read_text().replace(old, new) + "\n")
    with pytest.raises(InputError, match=message):
        Folder(plan("mine.py@chatty"))
