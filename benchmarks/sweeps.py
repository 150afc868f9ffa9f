"""Sweeps with a scripted model and no sandbox, which show what the driver and the workers cost.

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
    """Its seconds, and the peak of its own resident memory in MB."""
    began, peak = time.monotonic(), 0
    with started(*command, **QUIET) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024 // 10**6
            time.sleep(0.1)
    assert process.returncode == 0, command
    return time.monotonic() - began, peak


def throughput():
    given = [TASK, "-T", "samples=5000", "--model", "scripted/honest"]
    ours, _ = timed(BIN / "vmsweep", "run", *given, "--out", "ours")
    assert results("ours")[0]["completed"] == 5000
    plain, _ = timed(BIN / "inspect", "eval", os.path.relpath(TASK), *given[1:], "--display", "none")
    print(f"Episodes a second: ours {5000 / ours:.1f}, plain {5000 / plain:.1f}; ratio {plain / ours:.2f} (goal 1.0)")


def slots():
    sweep = {"tasks": TASK, "params": {"samples": 1200}, "models": "delayed/honest", "slots": 16, "out": "out"}
    with many_nodes.cluster(4) as nodes, nodes.drive(**sweep) as driver:
        assert driver.wait() == 0
    calls = [event for sample in logs("out")[0].samples for event in sample.events if event.event == "model"]
    spans = sorted((call.timestamp.timestamp(), call.completed.timestamp()) for call in calls)
    calling = {}
    for event in events("out", "episode"):
        if event["status"] == "done":
            calling.setdefault(event["node"], datetime.fromisoformat(event["time"]).timestamp())
    last = spans[-1][0]
    for since, first in [("the first call", spans[0][0]), ("each node's having a result", max(calling.values()))]:
        busy = sum(max(0, min(end, last) - max(start, first)) for start, end in spans)
        print(f"Slots in a model call, from {since} to the last call: {busy / 64 / (last - first):.1%} (goal 95%)")


def scale():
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
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                part()
