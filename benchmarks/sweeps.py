"""Measure the overhead of the driver and the workers, with sweeps that have a scripted model and no sandbox.

Usage: python -m benchmarks.sweeps [PART ...]. docs/reference/performance.md gives the method and the latest figures.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from tests.support.common import BIN, events, eventually, logs, results, started
from tests.support.machines import many_nodes

TASK = f"{Path(__file__).with_name('tasks.py')}@questions"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def timed(*command):
    """Run a command. Return its seconds and its peak resident memory in MB, which leaves out its child processes."""
    began, peak = time.monotonic(), 0
    with started(*command, **QUIET) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024 // 10**6
            time.sleep(0.1)
    assert process.returncode == 0, command
    return time.monotonic() - began, peak


def throughput():
    """Compare the episodes per second of `vmsweep run` and of plain `inspect eval`."""
    given = [TASK, "-T", "samples=5000", "--model", "scripted/honest"]
    ours, _ = timed(BIN / "vmsweep", "run", *given, "--out", "ours")
    assert results("ours")[0]["completed"] == 5000
    plain, _ = timed(BIN / "inspect", "eval", os.path.relpath(TASK), *given[1:], "--display", "none")
    print(f"Episodes a second: ours {5000 / ours:.1f}, plain {5000 / plain:.1f}; ratio {plain / ours:.2f} (goal 1.0)")


def slots():
    """Measure how much of the time a cluster's slots are busy, when the model is the only slow part."""
    node_count, slots_per_node = 4, 16
    sweep = {"tasks": TASK, "params": {"samples": 1200}, "models": "delayed/honest", "out": "out"}
    with many_nodes.cluster(node_count) as nodes, nodes.drive(**sweep, slots=slots_per_node) as driver:
        assert driver.wait() == 0
    calls = [event for sample in logs("out")[0].samples for event in sample.events if event.event == "model"]
    spans = sorted((call.timestamp.timestamp(), call.completed.timestamp()) for call in calls)
    first_results = {}
    for event in events("out", "episode"):
        if event["status"] == "done":
            first_results.setdefault(event["node"], datetime.fromisoformat(event["time"]).timestamp())
    last = spans[-1][0]
    for since, first in [("the first call", spans[0][0]), ("each node's having a result", max(first_results.values()))]:
        busy = sum(max(0, min(end, last) - max(start, first)) for start, end in spans)
        share = busy / (node_count * slots_per_node) / (last - first)
        print(f"Slots in a model call, from {since} to the last call: {share:.1%} (goal 95%)")


def scale():
    """Compare the time per episode of a small and a large sweep. Then time a resume and a Ctrl-C of the large one."""
    seconds = {}
    for episodes in (10_000, 100_000):
        shutil.rmtree("out", ignore_errors=True)
        command = [BIN / "vmsweep", "run", TASK, "-T", f"samples={episodes // 10}", "--out", "out"]
        command += ["--model", "scripted/honest,scripted/wrong"]
        seconds[episodes], peak = timed(*command, "--epochs", 5)
        assert sum(result["completed"] for result in results("out")) == episodes
        print(f"{episodes:,} episodes: {seconds[episodes] / episodes * 1000:.2f} ms each; driver's peak {peak} MB")
    print(f"Time per episode, ratio: {seconds[100_000] / seconds[10_000] / 10:.2f} (goal 1.3; memory 1,000 MB)")

    with open("out/events.jsonl", "rb") as stream:
        stream.seek(0, os.SEEK_END)
        began = time.monotonic()
        with started(*command, "--epochs", 6, **QUIET) as driver:
            eventually(lambda: b'"llm.call"' in stream.read())
            print(f"Resume, to the first new model call: {time.monotonic() - began:.1f} s (goal 20)")
            began = time.monotonic()
            driver.send_signal(signal.SIGINT)
            assert driver.wait() == 1
            print(f"Ctrl-C, to the exit with whole logs: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for part in [throughput, slots, scale]:
        if not sys.argv[1:] or part.__name__ in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                part()
