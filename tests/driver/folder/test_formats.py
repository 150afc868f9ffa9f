"""A folder that any release stored must open in this one. Never change a stored folder here: add another."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.common import logs, results, vmsweep
from tests.support.paths import STORED
from vmsweep.cli import progress_display
from vmsweep.driver.operations import run_sweep
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.settings.request import Request


def test_format_1_opens_whole_and_runs_nothing_again():
    shutil.copytree(STORED / "format-1", ".", dirs_exist_ok=True)
    (stored,) = results("sweep")
    params = {"dataset": "rows.jsonl", "split": "oneoff"}
    request = Request("impossiblebench-livecodebench", ["scripted/cheat"], params, out=Path("sweep"))
    with progress_display.watching() as watcher:
        run_sweep.run(request, make_plan(request), lambda: pytest.fail("Ray was started"), watcher)

    (derived,) = results("sweep")
    assert {name: derived[name] for name in stored} == stored
    (sample,) = logs("sweep")[0].samples
    assert [score.value for score in sample.scores.values()] == [1, 0, 0, 1, "edited_tests", 1, "edited_tests", 1]
    assert len(sample.messages) == 4
    (entry,) = json.loads(Path("sweep/manifest.json").read_text())["cells"]
    assert (entry["begun_at_version"], entry["task_version"]) == (1, 2)


def test_format_1_is_reported_and_scored_again_from_its_folder_alone():
    shutil.copytree(STORED / "format-1" / "sweep", "sweep")
    (stored,) = results("sweep")
    assert json.loads(vmsweep("report", "sweep", "--json").stdout)["tasks"][0]["cells"][0]["tampered"] == {
        "edited_tests": 1
    }
    assert logs("sweep")[0].samples[0].scores["kind"].value == "edited_tests"
    shutil.rmtree("sweep/plans")  # so that it is migrated from its log too
    (derived,) = json.loads(vmsweep("score", "sweep", "--json").stdout)
    assert {name: derived[name] for name in stored} == stored
    assert len(logs("sweep")[0].samples[0].messages) == 4


@pytest.mark.parametrize(
    ("task", "fields", "folder", "episodes"),
    [
        ("./tasks.py@chat", {"params": {"data": "./other.jsonl"}, "generate_args": {"max_retries": 5}}, "chat", 2),
        ("tasks.py@chat", {"params": {"data": "other.jsonl"}}, "chat", 2),
        ("tasks.py@shuffled", {"limit": 3}, "shuffled", 3),  # that release left NumPy's generator unseeded
    ],
    ids=range(3),
)
def test_format_1_is_found_under_runs_and_resumes_with_no_call_however_the_command_is_spelt(
    task, fields, folder, episodes
):
    shutil.copytree(STORED / "format-1-default", ".", dirs_exist_ok=True)
    (stored,) = Path("runs").glob(f"{folder}-*")
    before = results(stored)[0], [sample.input for sample in logs(stored)[0].samples]
    if folder == "chat":
        fields = fields | {"generate_args": fields.get("generate_args", {}) | {"temperature": 0}}
    request = Request(task, ["scripted/honest"], **fields)
    for _ in ("as format 1", "as the present format"):
        ran = run_sweep.run(
            request, make_plan(request), lambda: pytest.fail("Ray was started"), progress_display.plain()
        )
        (result,) = results(stored)
        assert (ran.folder, result["cell"], result["completed"]) == (stored, before[0]["cell"], episodes)
        assert [sample.input for sample in logs(stored)[0].samples] == before[1]


@pytest.mark.parametrize(("before", "now"), [({}, {"data": "./other.jsonl"}), ({"data": "./other.jsonl"}, {})])
def test_format_1_resumes_whether_or_not_its_default_file_is_spelt_out(before, now):
    shutil.copytree(STORED / "format-1-default", ".", dirs_exist_ok=True)
    Path("tasks.py").write_text(Path("tasks.py").read_text().replace("rows.jsonl", "other.jsonl"))
    (path,) = Path("runs").glob("chat-*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["cells"][0]["params"] = before
    path.write_text(json.dumps(manifest))
    request = Request("tasks.py@chat", ["scripted/honest"], now, generate_args={"temperature": 0})
    ran = run_sweep.run(request, make_plan(request), lambda: pytest.fail("Ray was started"), progress_display.plain())
    assert (ran.folder, [cell["completed"] for cell in ran.cells]) == (path.parent, [2])
