"""Time a sweep's start: a small one against plain `inspect eval`, and the resume of a large one against release 0.1.0.

Usage: python -m benchmarks.startup [PART ...]. docs/reference/performance.md gives the method and the latest figures.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sweeps import QUIET
from tests.support.common import BIN, started, write
from vmsweep.common.hashing import fingerprint

REPOSITORY = Path(__file__).parents[1]
RELEASE = "010de42"
ROUNDS = 3
MODELS, SAMPLES, EPOCHS = ["scripted/honest", "scripted/wrong"], 10_000, 5
# The task notes the moment of its first call in a file, and in a large sweep then waits to be killed.
TASK = """
import asyncio, pathlib
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver

@solver
def note_first_call(hang):
    async def solve(state, generate):
        pathlib.Path("called").touch()
        await asyncio.sleep(600 * hang)
        return await generate(state)
    return solve

@task
def questions(samples, sandbox=None):
    dataset = [Sample(f"Question {n}. " * 20, target="scripted") for n in range(samples)]
    return Task(dataset, solver=note_first_call(samples > 100), scorer=includes(), sandbox=sandbox)
"""


def to_first_call(command, env=None, wait=True):
    """Return the seconds from a command's start to its first call. Without `wait`, kill the command then."""
    Path("called").unlink(missing_ok=True)
    began = time.monotonic()
    with started(*command, env=os.environ | (env or {}), **QUIET) as process:
        while not Path("called").exists():
            assert process.poll() is None, command
            time.sleep(0.02)
        seconds = time.monotonic() - began
        assert not wait or process.wait() == 0
    time.sleep(1)  # This lets the command's other processes end.
    return seconds


def small():
    for title, sandbox in [("no sandbox", []), ("VMs", ["-T", "sandbox=vm"])]:
        given = ["task.py", "-T", "samples=4", *sandbox, "--model", MODELS[0]]
        ours, plain = [], []
        for _ in range(1 + ROUNDS):
            shutil.rmtree("out", ignore_errors=True)
            ours.append(to_first_call([BIN / "vmsweep", "run", *given, "--out", "out"]))
            plain.append(to_first_call([BIN / "inspect", "eval", *given, "--display", "none"]))
        ours, plain = statistics.median(ours[1:]), statistics.median(plain[1:])
        print(f"First call, {title}: {ours:.1f} s, plain {plain:.1f} s; ratio {ours / plain:.2f} (goal 1.5)")


def fill_store(folder):
    """Give every planned episode a finished attempt. Nothing reads an attempt's sample before the first call."""
    shutil.rmtree(folder / "store", ignore_errors=True)
    (folder / "status.json").unlink(missing_ok=True)
    done = {"number": 1, "kind": "episode", "status": "done", "cause": None, "final": True, "has_sample": True}
    done |= {"node": "node", "time": "2026-01-01T00:00:00.000+00:00", "tokens_input": 60, "tokens_output": 8}
    lines = []
    for cell in json.loads((folder / "manifest.json").read_text())["cells"]:
        (folder / "store" / cell["id"]).mkdir(parents=True)
        for sample in cell["rows"]:
            for epoch in range(1, EPOCHS + 1):
                lines.append(json.dumps({"cell": cell["id"], "sample": sample, "epoch": epoch, **done}) + "\n")
                (folder / "store" / cell["id"] / f"{fingerprint(sample)}.{epoch}.1").write_text(lines[-1])
    (folder / "store/index.jsonl").write_text("".join(lines))


def resume():
    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASE, "vmsweep"])
    Path("release").mkdir()
    subprocess.run(["tar", "-x", "-C", "release"], input=archive, check=True)
    seconds = {}
    for name, source in [("ours", REPOSITORY), (RELEASE, Path("release").absolute())]:
        command = [sys.executable, "-m", "vmsweep", "run", "task.py", "-T", f"samples={SAMPLES}", "--out", name]
        command += ["--model", ",".join(MODELS), "--epochs"]
        env = {"PYTHONPATH": str(source)}
        to_first_call([*command, EPOCHS], env, wait=False)
        fill_store(Path(name))
        times = [to_first_call([*command, EPOCHS + 1], env, wait=False) for _ in range(ROUNDS)]
        called = json.loads(Path(name, "events.jsonl").read_text().splitlines()[-1])
        assert called.get("epoch", EPOCHS + 1) == EPOCHS + 1, "the stored episodes were not recognised"
        seconds[name] = statistics.median(times)
    ours, theirs = seconds.values()
    print(f"Resuming 100,000 episodes: {ours:.1f} s, {RELEASE} {theirs:.1f} s; ratio {ours / theirs:.2f} (goal 0.5)")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["VMSWEEP_ALLOW_EMULATION"] = "1"
    for part in [small, resume]:
        if not sys.argv[1:] or part.__name__ in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                write("task.py", TASK)
                part()
