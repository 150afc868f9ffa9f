"""A cell's log is added to, not made anew."""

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
    def __init__(self, made=None):
        made = made or plan()
        (self.cell,), self.store, self.manifest = made.cells, AttemptStore(HERE), Manifest(HERE, made)
        self.manifest.write({}, [])
        self.log = Path(self.manifest.log(self.cell))

    def add(self, id, status="done", value=1):
        key, scores = (self.cell.id, str(id), 1), {"always_right": Score(value=value)}
        number, final = len(self.store.attempts(key)) + 1, status != "retry"
        cause = None if status == "done" else "a fault"
        sample = EvalSample(id=id, epoch=1, input=self.cell.rows[id - 1].sample.input, target="", scores=scores)
        attempt = Attempt(*key, number, "episode", status, cause, final, True, "node", events.now(), 1, 1)
        self.store.add(attempt, inspect_private.pack(sample))

    def episodes(self, cell):
        return CellEpisodes(cell, self.store, RowFindings(HERE, None))

    def update(self):
        asyncio.run(CellLog(self.log, self.cell, []).update(self.episodes(self.cell)))
        return self.read()

    def finish(self):
        progress = Progress({self.cell.id: CellProgress("", "", 4)})
        outputs = ResultWriter(HERE, [self.cell], self.episodes, self.manifest.log, progress, [])
        (result,) = asyncio.run(outputs.write())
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

    read, real = [], AttemptStore.sample
    monkeypatch.setattr(
        AttemptStore, "sample", lambda store, attempt: read.append(attempt.sample) or real(store, attempt)
    )
    folder.add(2, value=0)
    folder.add(3, "retry")
    assert folder.update() == ("started", {1: "scored", 2: "scored"})
    assert folder.finish() == (("cancelled", {1: "scored", 2: "scored"}), 0.5)
    assert [(each.id, each.error) for each in read_eval_log_sample_summaries(folder.log)] == [(1, None), (2, None)]
    assert read == ["2"]
    size = folder.log.stat().st_size
    folder.finish()
    assert abs(folder.log.stat().st_size - size) < 100
    assert zipfile.ZipFile(folder.log).testzip() is None


def test_a_score_that_is_not_a_number_is_left_out_of_the_metrics():
    folder = Folder()
    folder.add(1)
    folder.add(2, value=float("nan"))
    assert folder.finish() == (("cancelled", {1: "scored", 2: "scored"}), 1)


@pytest.mark.parametrize("harm", [Path.unlink, lambda log: log.write_bytes(log.read_bytes()[:-50])])
def test_a_lost_or_damaged_log_is_made_again(harm):
    folder = Folder()
    folder.add(1)
    folder.finish()
    harm(folder.log)
    assert folder.finish() == (("cancelled", {1: "scored"}), 1)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("Sample {number}.", "Sample {number}!", "input was 'Sample 0.', and is 'Sample 0!'"),
        ("take_turns(turns, seconds), s", "take_turns(2, seconds), s", "plan.steps.0.params.turns was '1', and is '2'"),
    ],
)
def test_a_refused_resume_says_what_differs(old, new, said):
    Path("mine.py").write_text(TASKS.read_text())
    folder = Folder(plan("mine.py@chatty"))
    folder.add(1)
    folder.finish()
    # Of another size: Python keeps its bytecode after an edit that changes neither that nor the second.
    Path("mine.py").write_text(TASKS.read_text().replace(old, new) + "\n")
    with pytest.raises(InputError, match=said):
        Folder(plan("mine.py@chatty"))
