"""A release of Inspect that moves a name, or stops calling one of our patches, is noticed and named."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import made_sweeps
from tests.support.common import TASKS, results, vmsweep, write
from vmsweep.inspect_api import inspect_private, version_check
from vmsweep.inspect_api.inspect_private import TESTED_VERSIONS, Unsupported

PROJECT = Path(__file__).parents[2]
PASSES = dict.fromkeys(["reading", "planning", "writing", "sandbox", "episodes", "rescoring"])


def another_release(code=""):
    """Return a folder that, first on Python's path, makes Inspect seem a later release which this code has changed."""
    write(
        "release/inspect_ai-0.3.999.dist-info/METADATA", "Metadata-Version: 2.1\nName: inspect-ai\nVersion: 0.3.999\n"
    )
    write("release/changes.py", code)
    # Ray's own processes would take too long to start if each imported Inspect.
    start = "import sys\nif '/ray/' not in str(sys.orig_argv): import changes"
    return str(write("release/sitecustomize.py", start).parent)


def on_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}


def test_the_locked_version_and_the_oldest_allowed_are_tested_and_later_ones_are_allowed():
    required = map(Requirement, tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = (each.specifier for each in required if each.name == "inspect-ai")
    assert {str(each) for each in allowed} == {f">={TESTED_VERSIONS[0]}", "<0.4"}
    assert f"inspect-ai=={TESTED_VERSIONS[-1]}" in (PROJECT / "constraints.txt").read_text().split()


def test_the_installed_inspect_passes_every_trial():
    assert version_check.run_trials() == PASSES


def test_only_an_untested_version_is_tried_and_only_passes_are_remembered(monkeypatch, own_cache):
    tried, notes = [], []

    def run_trials():
        tried.append(1)
        return PASSES | {"rescoring": "it moved"}

    monkeypatch.setattr(version_check, "run_trials", run_trials)

    def require(installed, adds_scorer=False):
        monkeypatch.setattr(version_check, "version", lambda name: installed)
        version_check.require_for_sweep(adds_scorer, adds_scorer, notes.append)
        return len(tried)

    assert [require(each) for each in (TESTED_VERSIONS[-1], "0.3.998", "0.3.998", "0.3.999")] == [0, 1, 1, 2]
    with pytest.raises(Unsupported, match=r"cannot add a scorer to a sweep with Inspect .*: it moved"):
        require("0.3.999", adds_scorer=True)
    assert (len(tried), len(notes)) == (3, 3)


def test_each_name_that_others_use_is_there_and_has_a_feature():
    assert all(hasattr(inspect_private, name) for name in inspect_private.__all__)
    assert set(inspect_private.__all__) - inspect_private._FEATURE_OF.keys() == {"EvalScorer", "PrerequisiteError"}


@pytest.mark.slow
def test_with_no_private_name_at_all_every_module_still_imports_and_each_use_is_a_clear_error():
    program = """
        import builtins, importlib, pkgutil, vmsweep
        real = builtins.__import__

        def moved(name, globals=None, *rest, **options):
            if "._" in name and name.startswith("inspect_ai") and globals["__name__"].startswith("vmsweep"):
                raise ImportError(f"No module named {name!r}")
            return real(name, globals, *rest, **options)

        builtins.__import__ = moved
        for name in ["_registry", "api", "cli.main", "remote.head_main", "workers.actor", "driver.report.write_report"]:
            importlib.import_module(f"vmsweep.{name}")
        from vmsweep.inspect_api import inspect_private
        for use in (lambda: inspect_private.SANDBOX_TOOLS_DIR, inspect_private.provider_names):
            try:
                use()
            except inspect_private.Unsupported as error:
                print(error)
    """
    done = subprocess.run([sys.executable, write("program.py", program)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    told = [line.partition(" with Inspect")[0] for line in done.stdout.splitlines()]
    assert told == ["vmsweep cannot serve Inspect's sandboxes", "vmsweep cannot load tasks"]


@pytest.mark.slow
@pytest.mark.ray
def test_a_name_that_has_moved_disables_one_command_and_the_others_work(own_cache):
    made_sweeps.sweep("old", made_sweeps.rows("rows", ["a"]), lambda *_: "solved")
    env = on_path(another_release("import inspect_ai._eval.score as score; del score.task_state_from_sample"))
    told = vmsweep("score", "old", "--scorer", "includes", env=env, status=2).stderr
    assert "cannot add a scorer to a sweep with Inspect 0.3.999: cannot import name 'task_state_from_sample'" in told
    assert f"pip install inspect-ai=={TESTED_VERSIONS[-1]}" in told and "Traceback" not in told
    run = vmsweep("run", f"{TASKS}@chatty", "--model", "scripted/honest", "--out", "out", env=env)
    assert ("Checking Inspect 0.3.999" in run.stderr, results("out")[0]["completed"]) == (True, 4)
    assert "Checking Inspect" not in vmsweep("score", "old", env=env).stderr


SILENT_CHANGES = {
    "does not ask for a permit": """
        from inspect_ai.model import Model
        own = Model._connection_concurrency
        Model.__getattribute__ = lambda self, name: (
            own.__get__(self) if name == "_connection_concurrency" else object.__getattribute__(self, name)
        )
    """,
    "set-up cannot be told": """
        import inspect_ai.tool._sandbox_tools_utils.sandbox as tools
        async def later(sandbox): ...
        tools.resolve_root_access = later
    """,
    "whose VM was lost would stand": """
        import types
        import inspect_ai._eval.task.run as run
        run.__class__ = type("Fixed", (types.ModuleType,), {"__setattr__": lambda *_: None})
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("problem", SILENT_CHANGES)
def test_a_patch_that_would_fail_silently_stops_the_sweep_before_it_starts(problem, own_cache):
    env = on_path(another_release(SILENT_CHANGES[problem]))
    told = vmsweep("run", f"{TASKS}@chatty", "--model", "scripted/honest", "--out", "out", env=env, status=2).stderr
    assert problem in told
    assert not Path("out/manifest.json").exists()
