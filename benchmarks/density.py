"""Measure how many episodes one machine holds, beside Inspect's Docker provider, and what a sample waits to start.

Usage: python -m benchmarks.density [PART ...]. It needs root. docs/reference/performance.md gives the method and the
latest figures.
"""

import contextlib
import functools
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil
from inspect_ai.log import read_eval_log

from benchmarks.sweeps import QUIET
from tests.support import made_images
from tests.support.common import BIN, events, started, write
from tests.support.machines.native_docker import COMPOSE, docker_with_bundled_image
from tests.support.machines.small_node import small_node

EPISODES = 140
SWE_EPISODES = 24
TASKS = """
import asyncio, pathlib, time
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def commands(turns, script, await_file=None):
    async def solve(state, generate):
        state.metadata["began"] = time.time()
        for _ in range(turns):
            assert (await sandbox().exec(["bash", "-c", script], timeout=60)).success
            await asyncio.sleep(0 if await_file else 60)  # This stands in for a model's time to think.
            state = await generate(state)
        state.metadata["ended"] = time.time()
        if await_file:
            pathlib.Path(f"holding-{state.sample_id}").touch()
            while not pathlib.Path(await_file).exists():
                await asyncio.sleep(1)
        return state
    return solve

@task
def light(samples, turns=4):
    dataset = [Sample("Work.", target="right") for _ in range(samples)]
    solver = commands(turns, "ls /usr/bin | wc -l; date >> notes")
    return Task(dataset, solver=solver, scorer=includes(), sandbox=("docker", "compose.yaml"))

@task
def swe(samples):
    dataset = [Sample("Work.", target="", metadata={"number": number}) for number in range(samples)]
    # This stands in for a test run: it reads 150 MB of its image, and holds 400 MB for a moment.
    script = "cat /own/* /shared/1?? > /dev/null && dd if=/dev/zero of=/dev/null bs=400M count=1"
    return Task(dataset, solver=commands(1, script, "release"), scorer=includes(), sandbox=("docker", "swe.yaml"))
"""


def measured(title, command, logs):
    """Run a command, print how its episodes went, and return their number per hour."""
    free_before = least_free = psutil.virtual_memory().available
    began = time.monotonic()
    with started(*command, **QUIET) as process:
        while process.poll() is None:
            least_free = min(least_free, psutil.virtual_memory().available)
            time.sleep(0.5)
    seconds = time.monotonic() - began
    samples = read_eval_log(next(Path(logs).glob("*.eval"))).samples
    done = [sample for sample in samples if not sample.error]
    changes = sorted((sample.metadata[name], step) for sample in done for name, step in [("began", 1), ("ended", -1)])
    at_once = max(itertools.accumulate(step for _, step in changes))
    failed = len(samples) - len(done) + sum(len(sample.error_retries or []) for sample in samples)
    per_hour = 3600 * len(done) / seconds
    print(f"{title}: {len(done)} episodes in {seconds:.0f} s, {per_hour:.0f} an hour; {at_once} at once; ", end="")
    print(f"{failed} failures; at most {(free_before - least_free) / 2**30:.1f} GiB")
    return per_hour


def plain(logs, samples, *flags):
    given = ["tasks.py@light", "-T", f"samples={samples}", "--model", "scripted/honest"]
    return [BIN / "inspect", "eval", *given, "--display", "none", "--no-fail-on-error", "--log-dir", logs, *flags]


def episodes():
    """Compare episodes an hour, on work that mostly waits. Each has four light commands, a minute apart."""
    subprocess.run([BIN / "vmsweep", "images", "build", "compose.yaml"], check=True, **QUIET)
    given = ["tasks.py@light", "-T", f"samples={EPISODES}", "--model", "scripted/honest", "--out", "ours"]
    ours = measured("Ours, by default", [BIN / "vmsweep", "run", *given], "ours/logs")
    with docker_with_bundled_image(Path.cwd()):
        # By default, Docker runs two sandboxes for each core, so one round of that many shows its rate.
        default = measured("Docker, by default", plain("default", 2 * os.cpu_count()), "default")
        limits = [f"--max-{name}={EPISODES}" for name in ("sandboxes", "samples", "connections")]
        tuned = measured("Docker, tuned", plain("tuned", EPISODES, *limits), "tuned")
    print(f"Ours against Docker's default: {ours / default:.1f} (goal 10); against Docker tuned: {ours / tuned:.2f}")


def sample_start():
    """Time a sample's start under plain `inspect eval`, until its solver's, with one sample at a time."""
    subprocess.run([BIN / "vmsweep", "images", "build", "compose.yaml"], check=True, **QUIET)
    medians = {}
    with docker_with_bundled_image(Path.cwd()):
        for name in ("vm", "docker"):
            flags = ["-T", "turns=0", "--max-samples=1", f"--sandbox={name}:compose.yaml"]
            subprocess.run(list(map(str, plain(name, 11, *flags))), check=True, **QUIET)
            samples = read_eval_log(next(Path(name).glob("*.eval"))).samples
            waits = [each.metadata["began"] - datetime.timestamp(each.events[0].timestamp) for each in samples]
            medians[name] = statistics.median(waits)
            print(f"From a sample's start to its solver's, {name}: {medians[name]:.2f} s; the first {waits[0]:.2f} s")
    print(f"Ratio: {medians['vm'] / medians['docker']:.2f} (goal 0.3)")


def swe_size():
    """Count the episodes that a node of 16 GiB holds at once, if each has a 4 GiB limit and an image of its own."""

    def random_layer(name, files):
        data = (random.randbytes(200_000) + bytes(300_000) for _ in range(files))
        return made_images.layer(*(made_images.member(f"{name}/{n}", each) for n, each in enumerate(data)))

    Path("registry").mkdir()
    with made_images.registry(Path("registry").absolute()) as registry, small_node(gib=16) as node:
        shared = [made_images.busybox(), random_layer("shared", 2000)]
        bash = made_images.layer(made_images.member("bin/bash", b'#!/bin/sh\nexec sh "$@"', mode=0o755))
        compress = functools.lru_cache(4)(made_images.compressed)  # The shared layers are compressed only once.
        for number in range(SWE_EPISODES):
            registry.push(f"swe{number}", [*shared, bash, random_layer("own", 200)], compress, Cmd=["sleep", "inf"])
        image = f"{registry.host}/swe${{SAMPLE_METADATA_NUMBER}}"
        write("swe.yaml", f"services:\n  default: {{image: '{image}', mem_limit: 4g, network_mode: none}}")
        given = ["tasks.py@swe", "-T", f"samples={SWE_EPISODES}", "--model", "scripted/honest", "--out", "swe"]
        with started(*node.prefix, BIN / "vmsweep", "run", *given, **QUIET) as process:
            # The episodes keep their VMs until no further one has got through its test run for a while.
            holding, last_change = 0, time.monotonic() + 120
            while holding < SWE_EPISODES and time.monotonic() < last_change + 60:
                time.sleep(1)
                if holding != (holding := len(list(Path().glob("holding-*")))):
                    last_change = time.monotonic()
            Path("release").touch()
            assert process.wait() == 0
        assert not node.has_hit_its_limit
    retries = sum(event["status"] == "retry" for event in events("swe", "episode"))
    print(f"SWE-size episodes at once in 16 GiB: {holding} of {SWE_EPISODES} (goal 12); {retries} retries")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(VMSWEEP_ALLOW_EMULATION="1", DOCKER_HOST="unix:///nonexistent/docker.sock")
    for part in [sample_start, episodes, swe_size]:
        if not sys.argv[1:] or part.__name__ in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                write("tasks.py", TASKS)
                write("compose.yaml", COMPOSE + "    mem_limit: 1536m\n")
                part()
