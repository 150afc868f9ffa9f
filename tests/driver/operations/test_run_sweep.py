"""Test whole sweeps with no sandbox, on real Ray."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from inspect_ai.log import read_eval_log, read_eval_log_sample_summaries

from tests.support.common import (
    AS_ROOT,
    BIN,
    TASKS,
    alive,
    descendants,
    events,
    eventually,
    logs,
    results,
    started,
    vmsweep,
    write,
)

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
        "fail late": (False, True, 0),  # A trajectory that was paid for is not run again unasked.
    }
    assert [event["status"] for event in events("out", "node")] == ["joined", "lost", "joined", "joined"]

    Path("mended").touch()
    vmsweep(*command, status=1)
    assert (results("out")[0]["completed"], results("out")[0]["errors"]) == (3, 1)


@pytest.mark.parametrize("signum", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stopped_sweep_leaves_no_process_loses_no_episode_and_wastes_no_reply(signum):
    command = ["run", f"{TASKS}@troubled", "-T", "inputs=first,wait", *HONEST, "--slots", 1]
    with started(BIN / "vmsweep", *command) as driver:
        eventually(lambda: len(events("out", "llm.call")) == 2)
        children = descendants(driver.pid)
        assert descendants(driver.pid, "raylet")
        if signum == signal.SIGINT:
            os.killpg(driver.pid, signum)
        else:
            driver.kill()
        assert driver.wait(60) == (1 if signum == signal.SIGINT else -signum)
    eventually(lambda: not alive(children), 90)
    assert json.loads(vmsweep("status", "out", "--json").stdout)["state"] == "stopped"
    if signum == signal.SIGINT:
        assert [(log.status, [sample.id for sample in log.samples]) for log in logs("out")] == [
            ("cancelled", ["first"])
        ]

    Path("go").touch()
    vmsweep(*command)
    assert [event["sample"] for event in events("out", "llm.call")] == ["first", "wait", "wait"]
    (result,) = results("out")
    assert (result["completed"], result["attempts"], result["tokens_output"], result["tokens_wasted"]) == (2, 3, 21, 0)
    (cut_short,) = logs("out")[0].samples[1].error_retries
    assert ("stopped" if signum == signal.SIGINT else "killed") in cut_short.message


def test_a_running_sweep_can_be_watched_followed_and_read():
    with started(BIN / "vmsweep", "run", f"{TASKS}@troubled", "-T", "inputs=first,wait", *HONEST) as driver:
        (path,) = eventually(lambda: list(Path("out/logs").glob("*.eval")))
        log = read_eval_log(path)
        assert (log.status, [sample.id for sample in log.samples]) == ("started", ["first"])
        assert [summary.id for summary in read_eval_log_sample_summaries(path)] == ["first"]
        eventually(lambda: "1/2 episodes done, 1 running" in vmsweep("status", "out").stdout)
        eventually(lambda: "Doing: 1 agent." in vmsweep("status", "out").stdout)
        assert "Starting Ray" in Path("out/driver.log").read_text()
        assert "Samples that are: wait." in vmsweep("status", "out", "--follow", "first", status=2).stderr
        piped = {"stdout": subprocess.PIPE, "text": True}
        with (
            started(BIN / "vmsweep", "status", "out", "--follow", "wait", **piped) as follower,
            started(BIN / "vmsweep", "status", "out", "--watch", "--json", **piped) as watcher,
        ):
            assert [follower.stdout.readline() for _ in range(2)] == ["[user]\n", "  wait\n"]
            assert [each["sample"] for each in json.loads(watcher.stdout.readline())["running"]] == ["wait"]
            Path("go").touch()
            assert follower.stdout.read() == "\n[assistant]\n  This is a scripted reply.\n" * 2 + "\n[done]\n"
            assert json.loads(watcher.stdout.readlines()[-1])["state"] == "finished"
        assert driver.wait(60) == 0
    assert [sample.id for sample in logs("out")[0].samples] == ["first", "wait"]


@pytest.mark.slow
def test_a_sample_that_keeps_crashing_its_actor_is_isolated_and_spares_its_neighbours_retries():
    inputs = "inputs=slow 1,always crash,slow 2"
    vmsweep("run", f"{TASKS}@troubled", "-T", inputs, *HONEST, status=1)
    assert {s.id: (bool(s.scores), len(s.error_retries)) for s in logs("out")[0].samples} == {
        "slow 1": (True, 1),
        "always crash": (False, 3),
        "slow 2": (True, 1),
    }
    assert results("out")[0]["tokens_wasted"] == 0  # The neighbours went on from their replies.


@pytest.mark.slow
def test_the_many_jobs_of_a_worker_that_is_lost_once_share_its_successor():
    inputs = ",".join([*(f"slow {number}" for number in range(20)), "crash once"])
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]  # A node of one core has only one worker.
    vmsweep("run", f"{TASKS}@troubled", "-T", f"inputs={inputs}", *HONEST, "--slots", 21, prefix=one_core)
    samples = logs("out")[0].samples
    assert [len(sample.error_retries) for sample in samples] == [1] * 21
    assert len({sample.metadata["pid"] for sample in samples}) == 1


@pytest.mark.slow
def test_a_frozen_actor_is_given_up_and_killed():
    command = [BIN / "vmsweep", "run", f"{TASKS}@troubled", "-T", "inputs=freeze once,wait", *HONEST, "--slots", 1]
    with started(*command, env=os.environ | {"VMSWEEP_SILENCE_SECONDS": "15"}) as driver:
        eventually(Path("waiting").exists)
        eventually(lambda: not psutil.pid_exists(int(Path("frozen").read_text())), 60)
        Path("go").touch()
        assert driver.wait(60) == 0
    (retry,) = logs("out")[0].samples[0].error_retries
    assert "silent for 15 s" in retry.message


@pytest.mark.parametrize(("size", "message"), [("100m", "is nearly full"), ("140m", "A disk is full")])
@pytest.mark.slow
def test_a_full_disk_stops_the_sweep_with_nothing_damaged(size, message):
    """On the smaller disk the sweep starts nothing. On the larger one, the task fills the disk all at once."""
    Path("disk").mkdir()
    run = f"{BIN}/vmsweep run {TASKS}@troubled -T 'inputs=first,fill the disk,last' --model scripted/honest --slots 1"
    script = f"""
        mount -t tmpfs -o size={size} none disk
        {run} --out disk/out && exit 9
        rm -f disk/filler; cp -r disk/out out
    """
    done = subprocess.run([*AS_ROOT, "sh", "-ec", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (0, True, False), done.stderr
    if size == "140m":
        subprocess.run(f"{run} --out out", shell=True, check=True)
        (result,) = results("out")
        assert (result["completed"], result["attempts"]) == (3, 4)
        assert [json.loads(line)["version"] for line in Path("out/events.jsonl").read_text().splitlines()]


@pytest.mark.slow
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
