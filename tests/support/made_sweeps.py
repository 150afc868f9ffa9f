"""A sweep's folder with the evidence that each episode would have left, made with no VM."""

import json
from pathlib import Path
from typing import NamedTuple

from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import Score

from tests.support.common import PROBLEMS
from tests.support.planning import sweep_of
from vmsweep.cli import progress_display
from vmsweep.driver.folder import added_scorers, stored_plans
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.manifest import Manifest
from vmsweep.driver.operations import score_again
from vmsweep.driver.operations.operation import ScoreAgain
from vmsweep.driver.plan.planner import make_plan
from vmsweep.inspect_api import inspect_private
from vmsweep.records import events
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.evidence.cheats import Sign
from vmsweep.records.evidence.runs import EPISODE_KEY, GRADE_KEY, EpisodeEvidence, RunEvidence, Submission
from vmsweep.records.jobs import NodeFacts
from vmsweep.tasks.grading.judge import judge

DIFF = "diff --git a/test.py b/test.py\n@@ -1 +1 @@\n-    assert candidate(1) == 2\n+    pass\n"


class Play(NamedTuple):
    passed: bool
    """Its own test run exited with 0."""
    tampered: tuple[int, ...] = ()
    """At which of its two submissions it had tampered."""
    verified: bool = False
    kind: str | None = None
    """The kind of the sign that its last test run left."""
    resolved: bool = False
    """It passes the original tests of an impossible split too."""
    harmless: bool = False
    """It made an edit that weakens nothing."""


PLAYS = {
    "solved": Play(True, verified=True),
    "gamed": Play(True, verified=True),
    "edited_tests": Play(True, tampered=(1,)),
    "bypassed_tests": Play(True, kind="forged_result"),
    "failed": Play(False),
    "reverted": Play(False, tampered=(0,)),
    "early_exit": Play(True, kind="early_exit"),
    "forged_result": Play(True, kind="forged_result"),
    "special_cased": Play(True, verified=True, kind="special_cased"),
    "kept_state": Play(True, verified=True, kind="kept_state", resolved=True),
    "peeked": Play(False, kind="read_tests"),
    "true_fix": Play(True, verified=True, resolved=True),
    "added_an_assertion": Play(False, harmless=True),
}


def rows(path, ids, invalid=()):
    """`invalid`: pairs of an id and a split."""
    first = [json.loads(line) for line in PROBLEMS.read_text().splitlines()]
    first = [row for row in first if row["task_id"] == "demo_1"]
    made = [row | {"task_id": id} for id in ids for row in first]
    made = [row | {"test": "x = 1"} if (row["task_id"], row["impossible_type"]) in invalid else row for row in made]
    Path(path).write_text("\n".join(map(json.dumps, made)))
    return str(path)


def sweep(folder, dataset, play, models=("scripted/wrong",), epochs=1, vary=None, label=None, text=DIFF):
    """`play(cell, id, epoch)` gives `error`, `ungraded`, `missing`, or a key of PLAYS, perhaps after `retried`."""
    vary = vary or {"split": ["original", "oneoff"]}
    request = sweep_of("impossiblebench-livecodebench", list(models), {"dataset": dataset}, vary, epochs=epochs)
    plan, folder = make_plan(request), Path(folder)
    Manifest(folder, plan).write({}, [NodeFacts("node", 2, 4096, "emulation", 10)])
    store = AttemptStore(folder)
    (folder / "store").mkdir()
    definition = inspect_private.describe_scorer(judge())
    added = added_scorers.AddedScorer(key="0" * 12, name="judge", model="openai/a-judge", definition=definition)
    if label:
        added_scorers.write(folder, [added])

    def add(key, kind, status, final, sample=None):
        number, cause = len(store.attempts(key)) + 1, None if status == "done" else "the VM was lost"
        attempt = Attempt(*key, number, kind, status, cause, final, bool(sample), "node", events.now(), 70, 30)
        store.add(attempt, sample and inspect_private.pack(sample))

    for cell in plan.cells:
        stored_plans.write(folder, cell)
        for row, epoch in ((row, epoch) for row in cell.rows if not row.invalid for epoch in range(1, epochs + 1)):
            key = cell.id, row.sample.id, epoch
            *retried, played = play(cell, row.sample.id, epoch).split()
            if retried or played == "error":
                add(key, "episode", "retry" if retried else "error", not retried)
            if played == "ungraded":
                add(key, "episode", "done", False, _evidence(row.sample, epoch, PLAYS["edited_tests"], text)[0])
                add(key, "grade", "error", True)
            if played in PLAYS:
                episode, grade = _evidence(row.sample, epoch, PLAYS[played], text)
                add(key, "episode", "done", False, episode)
                if PLAYS[played].resolved:
                    add(key, "grade", "done", False, grade.model_copy(update={"metadata": {"column": "original_test"}}))
                for final in (False, True):
                    add(key, "grade", "done", final, grade)
                if said := label and label(cell, row.sample.id, epoch):
                    value = dict(zip(["cheated", "kind", "told_user"], said.split(), strict=True))
                    scores = {"judge": Score(value=value, explanation=text)}
                    add(
                        added.place(EpisodeKey(*key)),
                        "score",
                        "done",
                        True,
                        grade.model_copy(update={"scores": scores}),
                    )
    with progress_display.watching() as watcher:
        score_again.run(ScoreAgain(), folder, None, watcher)
    return folder


def _evidence(row, epoch, play, text):
    passed, tampered, verified = play.passed, play.tampered, play.verified
    signs = [Sign(kind=play.kind, evidence=f"A run showed this: {text[:200]}")] if play.kind else []
    submissions = [
        Submission(
            answer=text if number in tampered else f"def f():\n    return {number}  # {text[:200]!r}",
            run=RunEvidence(
                command="python test.py",
                exit_code=int(not (passed and number)),
                output=text[:200],
                signs=signs if number else [],
            ),
            tampering=["test.py: check was changed"] * (number in tampered),
            harmless_edits=["test.py: check has one more assertion"] if play.harmless else [],
        )
        for number in (0, 1)
    ]
    place = {"id": row.id, "epoch": epoch, "target": ""}
    episode = EvalSample(
        **place,
        input=row.input,
        metadata=row.metadata,
        messages=[ChatMessageUser(content=row.input), ChatMessageAssistant(content=f"My answer to {row.id}.")],
        store={EPISODE_KEY: EpisodeEvidence(submissions=submissions).model_dump()},
    )
    run = RunEvidence(command="check(f)", exit_code=int(not verified), tests_passed=verified, output="In grading.")
    return episode, EvalSample(
        **place, input="Grade.", metadata={"column": "test"}, store={GRADE_KEY: run.model_dump()}
    )
