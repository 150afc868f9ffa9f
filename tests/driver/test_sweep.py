"""Whole sweeps with no sandbox, on real Ray."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from tests.support import BIN, TASKS, alive, descendants, events, eventually, logs, results, started, vmsweep, write

pytestmark = pytest.mark.ray
HONEST = ["--model", "scripted/honest", "--out", "out"]


def test_metrics_equal_those_of_a_plain_eval_and_a_sweep_can_grow():
    Path("tasks.py").write_text(TASKS.read_text())
    vmsweep("run", "tasks.py@arithmetic", *HONEST, "--epochs", "2", "--limit", "3")
    printed = vmsweep("run", "tasks.py@arithmetic", *HONEST, "--json").stdout
    subprocess.run([BIN / "inspect", "eval", "tasks.py@arithmetic", *HONEST[:2], "--log-dir", "plain"], check=True)
    (ours,), plain = logs("out"), read_eval_log(next(Path("plain").glob("*.eval")))

    assert len(plain.results.scores) == 12
    assert ours.results == plain.results
    assert ours.reductions == plain.reductions
    assert ours.stats.model_usage == plain.stats.model_usage
    assert (ours.status, ours.plan, ours.eval.scorers) == ("success", plain.plan, plain.eval.scorers)
    assert [(s.id, s.epoch, s.scores) for s in ours.samples] == [(s.id, s.epoch, s.scores) for s in plain.samples]

    (result,) = json.loads(printed)
    assert [result] == results("out")
    assert (result["samples"], result["completed"], result["errors"]) == (15, 15, 0)
    assert (result["score_name"], result["score"]) == ("by_epoch/accuracy", pytest.approx(9 / 15))
    assert (result["tokens_input"], result["tokens_output"]) == (15 * 2, 15 * 7)
    # Over both runs, each episode ran once.
    assert len(events("out", "llm.call")) == 15
    assert [event["role"] for event in events("out", "message")].count("assistant") == 15
    assert (len(events("out", "message")), len(events("out", "metric"))) == (30, 45)

    before = Path("out/results.json").read_text()
    assert "Starting Ray" not in vmsweep("run", "tasks.py@arithmetic", *HONEST).stderr
    assert Path("out/results.json").read_text() == before


def test_one_actor_serves_two_models_and_a_retry():
    vmsweep("run", f"{TASKS}@troubled", "-T", "inputs=fine,fail once", *HONEST, "--model", "scripted/wrong")
    samples = [sample for log in logs("out") for sample in log.samples]
    assert len({sample.metadata["pid"] for sample in samples}) == 1
    assert {sample.metadata["home"] for sample in samples} == {str(Path.home())}
    assert [(s.id, s.output.model, len(s.error_retries)) for s in samples] == [
        ("fail once", "scripted/honest", 1),
        ("fine", "scripted/honest", 0),
        ("fail once", "scripted/wrong", 1),
        ("fine", "scripted/wrong", 0),
    ]


def test_failures_are_never_scores_and_the_same_command_tries_again():
    command = ["run", f"{TASKS}@troubled", "-T", "inputs=fine,crash once,always fail,fail late", *HONEST, "--slots", 1]
    assert "\x1b" not in vmsweep(*command, status=1).stderr
    (result,), (log,) = results("out"), logs("out")
    assert (result["status"], result["completed"], result["errors"], result["score"]) == ("error", 2, 2, 1.0)
    assert result["tokens_wasted"] == 10
    assert {s.id: (bool(s.scores), bool(s.error), len(s.error_retries)) for s in log.samples} == {
        "fine": (True, False, 0),
        "crash once": (True, False, 1),
        "always fail": (False, True, 2),
        "fail late": (False, True, 0),  # a trajectory that was paid for is not rolled again unasked
    }
    assert [event["status"] for event in events("out", "node")] == ["joined", "lost", "joined"]

    Path("mended").touch()
    vmsweep(*command, status=1)
    assert (results("out")[0]["completed"], results("out")[0]["errors"]) == (3, 1)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_loses_no_episode(signum):
    command = ["run", f"{TASKS}@troubled", "-T", "inputs=first,wait", *HONEST, "--slots", 1]
    with started(BIN / "vmsweep", *command) as driver:
        eventually(Path("waiting").exists)
        children = descendants(driver.pid)
        assert descendants(driver.pid, "raylet")
        os.killpg(driver.pid, signum) if signum == signal.SIGINT else driver.kill()
        assert driver.wait(60) == (1 if signum == signal.SIGINT else -signum)
    eventually(lambda: not alive(children), 90)
    if signum == signal.SIGINT:
        assert [(log.status, [sample.id for sample in log.samples]) for log in logs("out")] == [
            ("cancelled", ["first"])
        ]

    Path("go").touch()
    vmsweep(*command)
    assert [event["sample"] for event in events("out", "llm.call")] == ["first", "wait"]
    assert results("out")[0]["completed"] == 2


def test_a_task_with_a_helper_module_a_shuffle_and_a_sample_that_cannot_be_logged():
    write("task/helper.py", "import enum\nLevel = enum.Enum('Level', 'EASY')")
    write(
        "task/mine.py",
        """
        from helper import Level
        from inspect_ai import Task, task
        from inspect_ai.dataset import MemoryDataset, Sample
        from inspect_ai.solver import solver

        @solver
        def keep_bytes():
            async def solve(state, generate):
                state.store.set("read", b"\\xff" if state.sample_id == 1 else b"text")
                return state
            return solve

        @task
        def mine():
            dataset = MemoryDataset([Sample(str(n), metadata={"level": Level.EASY}) for n in range(100)])
            dataset.shuffle()
            return Task(dataset, solver=keep_bytes())
    """,
    )
    vmsweep("run", "task/mine.py", *HONEST, "--model", "scripted/wrong", "--limit", 3, status=1)
    first, second = logs("out")
    assert [sample.input for sample in first.samples] == [sample.input for sample in second.samples]
    assert [bool(sample.error) for sample in first.samples] == [True, False, False]
    assert "cannot be written to a log" in first.samples[0].error.message


@pytest.mark.slow
def test_thousands_of_episodes_over_two_actors_each_run_once():
    vmsweep("run", f"{TASKS}@arithmetic", "-T", "samples=800", *HONEST, "--slots", 64)
    (result,) = results("out")
    assert (result["completed"], result["retried"]) == (2400, 0)
    calls = [(event["sample"], event["epoch"]) for event in events("out", "llm.call")]
    assert len(calls) == len(set(calls)) == 2400
