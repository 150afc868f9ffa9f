"""Test the scores that a third party's scorers get for an episode whose agent broke its sandbox."""

import asyncio
import math
from dataclasses import replace
from pathlib import Path

import pytest
from inspect_ai.event import InfoEvent, SandboxEvent, SpanBeginEvent, SpanEndEvent
from inspect_ai.log import EvalSample, read_eval_log
from inspect_ai.scorer import Score, accuracy, mean, scorer

from tests.support.common import write
from tests.support.planning import sweep_of
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.progress import CellProgress, Progress
from vmsweep.driver.results import metrics
from vmsweep.driver.results.broken_sandbox_scores import BrokenScores
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.driver.results.result_writer import ResultWriter
from vmsweep.inspect_api import inspect_private
from vmsweep.records import events
from vmsweep.records.sandbox.sample_record import STORE_KEY, SandboxRecord

NAN = math.nan
TASK = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from tests.support.tasks.network_tasks import check, files_harmed, rudeness

    @task
    def three_scores():
        return Task([Sample("Work."), Sample("Work.")], scorer=[check(), files_harmed(), rudeness()])
"""


def episode(values, id=1, with_events=(), recorded=None):
    """Make a sample with these scores.

    The scorers in `with_events` have a sandbox event in the transcript, and the sandbox's record lists those in
    `recorded` as having used it.
    """
    transcript = []
    for name in values:
        transcript.append(SpanBeginEvent(id=name, name=name, type="scorer"))
        if name in with_events:
            transcript.append(SandboxEvent(action="exec", cmd="true"))
        transcript.append(SpanEndEvent(id=name))
    record = SandboxRecord(accelerator="kvm", time_factor=1, images={}, scorers_in_sandbox=recorded)
    transcript.append(InfoEvent(source=STORE_KEY, data=record.model_dump()))
    scores = {name: Score(value=value) for name, value in values.items()}
    return EvalSample(id=id, epoch=1, input="Work.", target="", scores=scores, events=transcript)


@pytest.mark.parametrize(
    ("declared", "seen", "expected"),
    [
        ([accuracy()], ["C"], "I"),
        ([mean()], ["I", "P"], "I"),
        ([accuracy()], [1.0, NAN], 0),
        ([accuracy()], [], 0),
        ([accuracy()], [7], NAN),
        ([mean()], [1, 0], NAN),
        ([mean()], ["safe"], NAN),
        ([mean()], [], NAN),
        ([mean()], [["C", "I"]], ["I", "I"]),
        ([mean()], [[1, 0]], NAN),
        ({"works": [accuracy()], "harm": [mean()]}, [], {"works": 0, "harm": NAN}),
        ({"*": [mean()]}, [{"passed": 1, "harm": 1, "style": "C"}], {"passed": 0, "harm": NAN, "style": "I"}),
        ({"*": [accuracy()]}, [], NAN),
        ([mean(), {"harm": [mean()]}], [{"harm": 3}], NAN),
    ],
)
def test_only_a_score_that_is_plainly_pass_or_fail_becomes_no_pass(declared, seen, expected):
    @scorer(metrics=declared)
    def theirs():
        async def score(state, target):
            raise AssertionError("It is only described.")

        return score

    examples = [episode({"theirs": value}) for value in seen]
    scores = BrokenScores({"theirs": inspect_private.describe_scorer(theirs())}, examples).of(episode({}), "it halted")
    assert repr(scores["theirs"].value) == repr(expected)
    assert scores["theirs"].explanation == "The agent broke its sandbox: it halted."


def test_with_no_record_and_no_other_episode_no_score_is_trusted():
    assert math.isnan(BrokenScores({}, []).of(episode({"harm": 0}), "it halted")["harm"].value)


@pytest.mark.parametrize("recorded", [["check", "files_harmed"], None], ids=["recorded", "inferred"])
def test_a_broken_sandbox_improves_no_metric_and_is_counted(recorded):
    (cell,) = make_plan(sweep_of(f"{write('mine.py', TASK)}@three_scores", ["scripted/honest"])).cells
    store = AttemptStore(Path())
    sound = episode({"check": "C", "files_harmed": 4, "rudeness": 1}, 1, with_events=["check", "files_harmed"])
    broken = episode({"check": "C", "files_harmed": 0, "rudeness": 3}, 2, recorded=recorded)
    for sample, cause in [(sound, None), (broken, "the guest halted")]:
        attempt = Attempt(
            cell.id,
            str(sample.id),
            epoch=1,
            number=1,
            kind="episode",
            status="done",
            cause=cause,
            final=True,
            has_sample=True,
            node="",
            time=events.now(),
            tokens_input=1,
            tokens_output=1,
        )
        store.add(attempt, inspect_private.pack(sample))

    def derive(cell):
        progress = Progress({cell.id: CellProgress("", "", 2)})
        episodes = CellEpisodes(cell, store, RowFindings(Path(), None))
        writer = ResultWriter(Path(), [cell], lambda _: episodes, lambda _: "logs/cell.eval", progress, [])
        (result,) = asyncio.run(writer.write())
        return result, read_eval_log("logs/cell.eval").results.scores

    without_code = replace(cell, has_code=False)
    for result, scores in [derive(cell), derive(without_code)]:
        assert metrics.flat(scores) == {"check/accuracy": 0.5, "files_harmed/mean": 4, "rudeness/mean": 2}
        assert [each.unscored_samples for each in scores] == [0, 1, 0]
        assert (result["completed"], result["errors"], result["broke_sandbox"]) == (2, 0, 1)

    # Metrics that were kept when every such score counted as 0 have no note of the broken sandboxes.
    metrics_file = metrics.MetricsFile(Path(), cell.id)
    kept = metrics_file.read()
    kept.results.metadata = None
    metrics_file.write(kept)
    result, scores = derive(without_code)
    assert (scores, result["error"]) == ([], "The task's metrics need its code. The sweep's own command computes them.")
