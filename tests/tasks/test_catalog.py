"""Another package adds a graded benchmark with one entry point. Other tasks' parameters mean nothing to a sweep."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.common import results, vmsweep, write
from tests.support.paths import REPOSITORY
from tests.support.planning import fit, sweep_of
from vmsweep.common.errors import InputError
from vmsweep.driver.plan.planner import make_plan

_GUIDE = (REPOSITORY / "CONTRIBUTING.md").read_text()
BENCHMARK = re.search(r"```python\n(   from dataclasses.*?)   ```", _GUIDE, re.DOTALL)[1]
ANYBODYS = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample

    @task
    def anybodys(allow_internet=False, instance_ids=None, include_known_bad=False, dummy=None):
        return Task([Sample("Hello.")])
"""


def install(entry_point="essay_evals:BENCHMARK"):
    """Install the package in a folder of its own, and return the variables with which a command finds it."""
    write("site-packages/essay_evals/__init__.py", BENCHMARK)
    about = "site-packages/essay_evals-1.0.dist-info"
    write(f"{about}/METADATA", "Metadata-Version: 2.1\nName: essay_evals\nVersion: 1.0\n")
    write(f"{about}/entry_points.txt", f"[vmsweep.benchmarks]\nessays = {entry_point}\n")
    paths = [os.path.abspath("site-packages"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.mark.ray
def test_another_packages_benchmark_is_run_graded_reported_and_scored_again():
    installed = install()
    vmsweep("run", "essays", "--model", "mockllm/model", "--vary", "shortest=1,1000", "--out", "out", env=installed)
    ran = results("out")
    assert [(cell["task"], cell["outcomes"]) for cell in ran] == [("essays", {"solved": 2}), ("essays", {"failed": 2})]
    assert Path("out/report.html").exists()

    shutil.rmtree("out/logs")
    assert json.loads(vmsweep("score", "out", "--json", env=installed).stdout) == ran
    assert "benchmark essays, which is not installed" in vmsweep("score", "out", status=2).stderr


def test_a_broken_benchmark_is_named():
    done = vmsweep("run", "essays", "--dry-run", env=install("essay_evals:ABSENT"), status=2)
    assert "The installed benchmark essay_evals:ABSENT cannot be loaded" in done.stderr


def test_a_grader_of_no_benchmark_is_refused_before_anything_runs():
    with pytest.raises(InputError, match="LengthGrader belongs to no known benchmark"):
        fit(sweep_of(f"{write('mine.py', BENCHMARK)}@essays", ["mockllm/model"]))


def test_no_parameter_of_anybody_elses_task_opens_the_network_or_is_left_out_of_its_cell():
    write("theirs.py", ANYBODYS)

    def cell(**params):
        (found,) = make_plan(sweep_of("theirs.py", ["mockllm/model"], params)).cells
        return found

    assert cell(allow_internet=True).spec.network == "none"
    assert len({cell().id, cell(instance_ids="a").id, cell(include_known_bad=True).id}) == 3
    with pytest.raises(InputError, match="no default model"):
        make_plan(sweep_of("theirs.py", [], {"dummy": "oracle"}))
