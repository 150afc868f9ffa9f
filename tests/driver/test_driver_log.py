"""Test that a bug in vmsweep is not blamed on the user, and that its traceback is kept in a log."""

import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.common import DEMO, LCB, TASKS, write
from tests.support.paths import STORED
from vmsweep.cli import main
from vmsweep.cluster.ray_runtime import local
from vmsweep.common import secrets
from vmsweep.common.errors import InputError
from vmsweep.driver import driver_log
from vmsweep.driver.dispatch.job_run import JobRun
from vmsweep.inspect_api import loading
from vmsweep.records.jobs import CellSpec
from vmsweep.tasks.grading import judge
from vmsweep.tasks.inputs import datasets
from vmsweep.vm_images.jail import JailError
from vmsweep.workers import prebuild

HONEST = ["--model", "scripted/honest"]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Return a function that runs the command line in this process, and returns its exit status and stderr."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["vmsweep", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code, capsys.readouterr().err

    return run


def log_named_in(stderr):
    return Path(stderr.strip().rpartition("The traceback is in ")[2].removesuffix("."))


def test_an_error_before_the_sweep_begins_points_to_a_log_and_leaves_no_folder(command, monkeypatch):
    monkeypatch.setattr(local, "local_ray", lambda: {}["slip"])
    status, stderr = command("run", f"{TASKS}@arithmetic", *HONEST, "--out", "out")
    assert (status, "did not expect: KeyError: 'slip'" in stderr, "Traceback" in stderr) == (1, True, False)
    log = log_named_in(stderr).read_text()
    assert ("Starting Ray" in log, "KeyError: 'slip'" in log, Path("out").exists()) == (True, True, False)


def test_an_error_in_a_resumed_sweep_points_to_the_log_in_its_folder(command, monkeypatch):
    shutil.copytree(STORED / "format-1-default", ".", dirs_exist_ok=True)
    (folder,) = Path("runs").glob("shuffled-*")
    assert command("score", folder)[0] == 0
    monkeypatch.setattr(local, "local_ray", lambda: {}["slip"])
    status, stderr = command("run", "tasks.py@shuffled", *HONEST, "--limit", 3, "--epochs", 2, "--out", folder)
    assert (status, log_named_in(stderr)) == (1, folder / "driver.log")
    log = (folder / "driver.log").read_text()
    assert log.index("Writing the logs") < log.index("Starting Ray") < log.index("KeyError: 'slip'")


def test_a_validation_that_fails_after_it_has_begun_keeps_its_log(command, monkeypatch):
    def begin_and_fail(work, cluster):
        work.hooks.begin({}, [])
        raise KeyError("slip")

    monkeypatch.setattr(JobRun, "run", begin_and_fail)
    checked = ["-T", "split=original", "-T", f"solutions={DEMO / 'solutions.json'}", "--no-cache"]
    status, stderr = command("validate", *LCB, *checked, "--out", "out")
    assert (status, log_named_in(stderr).resolve()) == (1, Path("out/driver.log").resolve())


def test_a_jailed_program_that_fails_in_a_build_is_not_reported_as_our_bug(command, monkeypatch):
    monkeypatch.setattr(prebuild, "prebuild", Mock(side_effect=JailError("No space left on device")))
    status, stderr = command("images", "build")
    assert (status, "The build failed: No space left on device" in stderr) == (2, True)


def test_a_bug_in_a_built_in_task_is_ours_and_one_in_a_users_task_is_theirs(command, monkeypatch):
    write("mine.py", "from inspect_ai import task\n@task\ndef mine():\n    return {}['slip']\n")
    status, stderr = command("run", "mine.py@mine", *HONEST, "--dry-run")
    assert (status, "cannot be loaded: KeyError" in stderr) == (2, True)
    monkeypatch.delattr(datasets, "Path")
    status, stderr = command("run", *LCB, "-T", "split=original", *HONEST, "--dry-run")
    assert (status, "did not expect: NameError" in stderr) == (1, True), stderr


def test_the_log_has_the_hidden_cause_of_an_error_and_no_key():
    secrets.remember("SOME_API_KEY", key := "sk-log-0123456789abcdef")
    with pytest.raises(InputError), driver_log.of_run(Path()):
        driver_log.begin(Path())
        driver_log.note("from a guest: \x1b[2J\n2026-01-01 forged")
        try:
            raise ConnectionError(f"refused {key}")
        except ConnectionError:
            raise InputError("It cannot be reached.") from None
    log = Path("driver.log").read_text()
    assert "ConnectionError: refused [redacted SOME_API_KEY]" in log
    assert "\\x1b[2J\n    2026-01-01 forged" in log


def test_a_name_that_vmsweep_lacks_is_the_users_mistake(command):
    write("mine.py", "import vmsweep\nfrom inspect_ai import task\n@task\ndef mine():\n    return vmsweep.typo\n")
    status, stderr = command("run", "mine.py@mine", *HONEST, "--dry-run")
    assert (status, "cannot be loaded: AttributeError" in stderr) == (2, True)


def test_a_bug_in_a_built_in_scorer_is_ours(monkeypatch):
    monkeypatch.delattr(judge, "ResponseSchema")
    with pytest.raises(NameError):
        loading.make_scorer(CellSpec(judge.REFERENCE, {}, "scripted/honest"))


def test_shortening_an_unexpected_error_leaves_no_part_of_a_key(command, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-cut-0123456789abcdefghij")
    monkeypatch.setattr(local, "local_ray", lambda: {}["x" * 475 + key])
    _, stderr = command("run", f"{TASKS}@arithmetic", *HONEST, "--out", "out")
    assert "0123456789" not in stderr + log_named_in(stderr).read_text()
