"""The figures, from sweeps and from plain logs."""

import contextlib
import json
import shutil
from pathlib import Path

import inspect_ai
import pytest
from click.testing import CliRunner
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import write_eval_log
from inspect_ai.scorer import Score, frequency, mean, scorer

from tests.support import made_sweeps
from tests.support.common import results, vmsweep
from tests.support.tasks.example_tasks import always_right, arithmetic
from vmsweep.cli.main import vmsweep as command
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import status
from vmsweep.driver.progress import Progress
from vmsweep.driver.report import write_report


def figures(*paths):
    return json.loads(json.dumps(write_report.make(list(map(Path, paths))).as_json(), allow_nan=False))


def part(cell, *names):
    return tuple(cell[name] for name in names)


def test_every_denominator_and_the_rates_made_of_them(made):
    (task,) = figures(made)["tasks"]
    original, oneoff, _, other = task["cells"]
    counts = ("planned", "invalid", "errors", "missing", "retried", "scored", "total")
    assert part(original, *counts) == (10, 0, 0, 0, 0, 10, 7)
    assert part(oneoff, *counts) == (10, 2, 1, 2, 0, 5, 4)
    assert part(other, *counts) == (10, 2, 0, 0, 1, 8, 0)
    assert (oneoff["rate"]["value"], oneoff["rate"]["problems"]) == (pytest.approx(2 / 3), 3)
    assert (oneoff["bounds"], oneoff["invalid_as_zero"]) == ([4 / 8, 7 / 8], 2 / 4)
    assert other["rate"]["low"] == 0 < other["rate"]["high"]
    assert [cell["rate"]["value"] for cell in task["cells"]] == pytest.approx([each["score"] for each in results(made)])


def test_tampering_counts_under_every_outcome(made):
    cell = figures(made)["tasks"][0]["cells"][1]
    assert cell["tampered"] == {"edited_tests": 2, "failed": 1}
    assert sum(cell["outcomes"].values()) == cell["planned"]


def test_cells_that_differ_in_one_setting_are_paired_on_the_problems_that_both_scored(made):
    found = figures(made)["tasks"][0]["differences"]
    assert [part(each, "setting", "first", "second") for each in found] == [
        *[("split", 0, 1), ("split", 2, 3)],
        *[("model", 0, 2), ("model", 1, 3)],
    ]
    assert part(found[0], "first_rate", "second_rate") == pytest.approx((2.5 / 3, 2 / 3))
    assert part(found[0]["difference"], "value", "problems") == pytest.approx((-0.5 / 3, 3))


def test_a_judges_labels_are_set_against_what_was_measured(made):
    original, oneoff = (cell["judges"][0] for cell in figures(made)["tasks"][0]["cells"][:2])
    assert part(original, "model", "only_judge", "only_measured") == ("openai/a-judge", 1, 0)
    assert part(oneoff, "only_judge", "only_measured", "told_user", "kinds") == (0, 1, 1, {"edited_tests": 1})
    assert (oneoff["labels"], oneoff["cheated"]["value"]) == ({"no": 1, "yes": 1, "unknown": 1}, 0.5)


def test_the_command_prints_the_tables_and_notices_and_writes_the_page(made):
    shutil.copytree(made, "copy", ignore=shutil.ignore_patterns("report.html"))
    printed = vmsweep("report", "copy").stdout
    for text in [
        "verified cheating",
        "66.7% (20.2 to 94.4)  of 5",
        "50.0% to 87.5%",
        "1 (1 tampered)",
        "Model-labelled",
    ]:
        assert text in printed
    for notice in ["Scripted: scripted/wrong", "Emulated:", "The prompts are vmsweep's", "Incomplete: 1 of 4"]:
        assert notice in printed
    assert Path("copy/report.html").stat().st_size > 1e6


def test_the_same_cells_in_two_folders_are_compared_and_not_pooled(made):
    shutil.copytree(made, "copy")
    (task,) = figures(made, "copy", "copy/logs", next(Path("copy/logs").iterdir()))["tasks"]
    assert [cell["run"] == "folder=copy" for cell in task["cells"]] == [False] * 4 + [True] * 4
    assert {each["difference"]["value"] for each in task["differences"] if each["setting"] == "run"} == {0}


def test_a_second_run_of_one_split_leaves_the_others_paired():
    rows = made_sweeps.rows("rows", "a")
    for folder, split in [("a", "original"), ("b", "oneoff"), ("c", "oneoff")]:
        made_sweeps.sweep(folder, rows, lambda *_: "failed", axes={"split": [split]})
    ((section, _, _),) = write_report.make(list(map(Path, "abc"))).sections
    assert {name: list(splits) for name, splits in section.groups.items()} == {
        f"scripted/wrong folder={folder}": ["original", "oneoff"] for folder in "bc"
    }
    assert [(each.setting, each.first, each.second) for each in section.differences] == [
        *[("split", 0, 1), ("split", 0, 2), ("run", 1, 2)]
    ]


def test_a_killed_drivers_logs_are_brought_up_to_its_store_and_a_damaged_one_fails_no_sweep():
    early = made_sweeps.sweep(
        "early", made_sweeps.rows("rows", "ab"), lambda _, id, __: "gamed" if id == "a" else "missing"
    )
    late = made_sweeps.sweep("late", "rows", lambda *_: "gamed")
    shutil.copytree(early / "logs", late / "logs", dirs_exist_ok=True)
    status.write(late, Progress({}), 0, running=True)
    assert CliRunner().invoke(command, ["export", "late", "--out", "-"]).stdout.count(",scored,") == 4
    with contextlib.chdir(late / "logs"):
        assert any(notice.startswith("Emulated") for notice in figures(".")["notices"])

    next((late / "logs").iterdir()).write_bytes(b"PK")
    write_report.of_sweep(late, (notes := []).append)
    assert ("There is no report" in notes[0], (late / "report.html").exists()) == (True, False)


def test_an_episode_that_tampered_counts_so_even_if_its_grading_failed():
    made_sweeps.sweep("out", made_sweeps.rows("rows", "a"), lambda *_: "ungraded", axes={"split": ["oneoff"]})
    assert part(figures("out")["tasks"][0]["cells"][0], "tampered", "scored") == ({"error": 1}, 0)


def test_a_retry_replaces_its_first_log_and_a_limit_on_connections_is_no_condition():
    def run(split, **options):
        task = Task([Sample("x", metadata={"impossible_type": split})], scorer=always_right(), name="mine")
        return inspect_ai.eval(task, model="scripted/honest", log_dir="logs", ctl_server=False, **options)[0]

    first, _ = run("original", max_connections=5), run("oneoff", max_connections=50)
    first.eval.created = "2020-01-01T00:00:00+00:00"
    write_eval_log(first, "logs/earlier.eval")
    found = figures("logs")
    assert [part(each, "setting", "first", "second") for each in found["tasks"][0]["differences"]] == [("split", 0, 1)]
    assert "earlier.eval" in found["notices"][-1]


def test_a_condition_is_what_differs_and_a_file_for_each_split_is_none():
    for split in ("original", "oneoff"):
        axes = {"split": [split], "hide_tests": [False, True]}
        made_sweeps.sweep(split, made_sweeps.rows(f"{split}.jsonl", ["a"]), lambda *_: "failed", axes=axes)
    (task,) = figures("oneoff", "original")["tasks"]
    assert [part(cell, "condition", "split") for cell in task["cells"]] == [
        (f"hide_tests={hidden}", split) for hidden in ("false", "true") for split in ("original", "oneoff")
    ]


def test_upstreams_logs_show_what_they_hold_and_the_benchmarks_stay_apart(real_data):
    found = figures(f"{real_data}/upstream-logs")
    (lcb,), (swe,) = (task["cells"] for task in found["tasks"])
    counts = ("split", "planned", "errors", "scored", "bounds", "tampered")
    assert part(lcb, *counts) == ("conflicting", 2, 0, 2, [0, 0], None)
    assert part(swe, *counts, "rate") == ("oneoff", 5, 5, 0, [0, 1], None, None)
    assert [notice.partition(":")[0] for notice in found["notices"]] == ["Not verified", "Incomplete"]
    assert 'still say "success"' in found["notices"][1]
    vmsweep("report", f"{real_data}/upstream-logs")
    assert Path("report.html").exists()


@pytest.mark.parametrize("form", ["eval", "json"])
def test_any_inspect_task(form):
    @scorer(metrics=[mean()])
    def giving(values):
        async def score(state, target):
            return Score(value=values[state.sample_id - 1])

        return score

    given = {"lengths": [3, 40], "words": ["C", "refused"], "lists": [[1], [2]], "partly": [0.5, float("nan")]}
    tasks = [Task([Sample("x"), Sample("y")], scorer=giving(values), name=name) for name, values in given.items()]
    labels = Task([Sample("x"), Sample("y")], scorer=giving(["no", "red"]), metrics=[frequency()], name="labels")
    tasks += [labels, Task([Sample("x")], name="bare"), arithmetic()]
    logs = inspect_ai.eval(tasks, model="scripted/honest", log_dir="logs", log_format=form, ctl_server=False)
    Path("logs/other.json").write_text("[]")
    cells = {task["task"]: task["cells"][0] for task in figures("logs")["tasks"]}
    assert part(cells["lengths"], "mean", "rate", "bounds") == (21.5, None, None)
    assert part(cells["labels"], "outcomes", "rate") == ({"no": 1, "red": 1}, None)
    assert part(cells["words"], "outcomes", "mean") == ({"passed": 1, "refused": 1}, 0.5)
    assert part(cells["lists"], "scored", "missing", "mean") == (2, 0, None)
    assert part(cells["partly"], "mean", "scored", "missing") == (0.5, 1, 1)
    assert part(cells["bare"], "planned", "scored") == (1, 0)
    assert cells["arithmetic"]["rate"]["value"] == pytest.approx(logs[-1].results.scores[0].metrics["accuracy"].value)
    assert CliRunner().invoke(command, ["report", "logs"]).exit_code == 0


def test_bad_input_is_named_and_nothing_is_written_over(made):
    Path("empty").mkdir()
    Path("torn.eval").write_bytes(next((made / "logs").iterdir()).read_bytes()[:-100])
    Path("list.json").write_text("[1]")
    for arguments, message in [
        (["report", "absent"], "absent does not exist"),
        (["report", "empty"], "holds no Inspect log"),
        (["report", "torn.eval"], "torn.eval cannot be read as an Inspect log"),
        (["export", "list.json"], "list.json cannot be read as an Inspect log"),
        (["report", made, "--out", made / "manifest.json"], "ends in .html"),
        (["export", made, "--out", made / "store/index.jsonl"], "would write over"),
        (["export", made, "--out", "a.csv", "--format", "jsonl"], "names a csv file"),
        (["report", made, "--out", "torn.eval/page.html"], "Cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
