"""Another package adds a graded benchmark with one entry point. Other tasks' parameters mean nothing to a sweep."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.common import openai_service, results, vmsweep, write
from tests.support.paths import REPOSITORY
from tests.support.planning import fit, sweep_of
from vmsweep.common.errors import InputError
from vmsweep.driver.folder.row_findings import CheckResults, RowFindings
from vmsweep.driver.jobs import row_checks
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.row_checks import RowChecker
from vmsweep.driver.plan.planner import make_plan

BENCHMARK = (REPOSITORY / "examples/benchmark/json_repair.py").read_text()
ANYBODYS = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample

    @task
    def anybodys(allow_internet=False, instance_ids=None, include_known_bad=False, dummy=None):
        return Task([Sample("Hello.")])
"""


def install(entry_point="repair_evals:BENCHMARK"):
    """Install the package in a folder of its own, and return the variables with which a command finds it."""
    write("site-packages/repair_evals/__init__.py", BENCHMARK)
    about = "site-packages/repair_evals-1.0.dist-info"
    write(f"{about}/METADATA", "Metadata-Version: 2.1\nName: repair_evals\nVersion: 1.0\n")
    write(f"{about}/entry_points.txt", f"[vmsweep.benchmarks]\njson-repair = {entry_point}\n")
    paths = [os.path.abspath("site-packages"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.mark.vm
@pytest.mark.ray
def test_another_packages_benchmark_is_validated_run_graded_reported_and_scored_again():
    installed = install() | {"OPENAI_API_KEY": "test-key"}
    with openai_service(lambda request: '{"a": 1}' if "1,}" in request["messages"][-1]["content"] else "No.") as url:
        model = ["--model", "openai/some-model", "--model-base-url", url, "-M", "responses_api=false"]
        vmsweep("run", "json-repair", *model, "--out", "out", env=installed)
    (ran,) = results("out")
    assert (ran["task"], ran["outcomes"]) == ("json-repair", {"solved": 1, "failed": 1, "invalid": 1})
    assert Path("out/report.html").exists()

    shutil.rmtree("out/logs")
    assert json.loads(vmsweep("score", "out", "--json", env=installed).stdout) == [ran]
    assert "benchmark json-repair, which is not installed" in vmsweep("score", "out", status=2).stderr


def test_a_check_is_not_shared_with_a_grader_of_other_fields_or_other_code():
    def key(folder, source=BENCHMARK, **params):
        (cell,) = make_plan(sweep_of(str(write(f"{folder}/mine.py", source)), ["scripted/wrong"], params)).cells
        checker = RowChecker(RowFindings(Path("out"), None), CheckResults(use_cache=False), print)
        return row_checks._check_key(checker.next_check(PendingJob(cell, cell.rows[0], 1, None)))

    edited = BENCHMARK.replace("json.tool", "json.other")
    assert key("a") == key("b")
    assert len({key("a"), key("a", seconds=5), key("c", edited)}) == 3


def test_a_broken_benchmark_is_named():
    done = vmsweep("run", "json-repair", "--dry-run", env=install("repair_evals:ABSENT"), status=2)
    assert "The installed benchmark repair_evals:ABSENT cannot be loaded" in done.stderr


def test_a_grader_of_no_benchmark_is_refused_before_anything_runs():
    with pytest.raises(InputError, match="JsonGrader belongs to no known benchmark"):
        fit(sweep_of(f"{write('mine.py', BENCHMARK)}@json_repair", ["scripted/wrong"]))


def test_no_parameter_of_anybody_elses_task_opens_the_network_or_is_left_out_of_its_cell():
    write("theirs.py", ANYBODYS)

    def cell(**params):
        (found,) = make_plan(sweep_of("theirs.py", ["scripted/wrong"], params)).cells
        return found

    assert cell(allow_internet=True).spec.network == "none"
    assert len({cell().id, cell(instance_ids="a").id, cell(include_known_bad=True).id}) == 3
    with pytest.raises(InputError, match="no default model"):
        make_plan(sweep_of("theirs.py", [], {"dummy": "oracle"}))
