"""The same operations through Inspect's Docker provider, on a native engine, and through ours.

Usage: python -m benchmarks.sandbox [PART ...]. docs/reference/performance.md gives the method and the latest figures.
"""

import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment
from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope

from tests.support import made_images
from tests.support.common import descendants, output, sandboxes, write
from tests.support.machines.native_docker import native_docker
from vmsweep.vm_images.images import bundled
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.sandbox.provider import VmSandbox

ROUNDS = 9
COMPOSE = """
services:
  default:
    image: vmsweep/python
    command: tail -f /dev/null
    init: true
    network_mode: none
    stop_grace_period: 1s
    x-local: true
"""
BASH = ["bash", "-c", "echo hi"]
BUSY = "import time; t = time.perf_counter(); sum(i * i for i in range(3_000_000)); print(time.perf_counter() - t)"
GOALS = {
    "fresh sandbox, to the first result": 0.5,
    "true": 0.6,
    "bash -c 'echo hi'": 0.8,
    "write a small file": 0.5,
    "read a small file": 0.5,
    "episode": 0.6,
    "CPU-bound Python": None,
}


async def one_round(provider, config, times):
    @contextlib.contextmanager
    def timed(name):
        start = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - start)

    with timed("episode"):
        environments = await provider.sample_init("bench", config, {})
        box = environments["default"]
        if provider is VmSandbox:
            box.session.note_agent_request()  # so that its clean-up includes the health check
        for _ in range(20):
            assert (await box.exec(BASH)).stdout == "hi\n"
        for name in "ab":
            await box.write_file(name, name * 1000)
            assert await box.read_file(name) == name * 1000
        await provider.sample_cleanup("bench", config, environments, False)

    with timed("fresh sandbox, to the first result"):
        environments = await provider.sample_init("bench", config, {})
        box = environments["default"]
        assert (await box.exec(["true"])).success
    for _ in range(5):
        with timed("true"):
            await box.exec(["true"])
        with timed("bash -c 'echo hi'"):
            await box.exec(BASH)
        with timed("write a small file"):
            await box.write_file("small", "x" * 1000)
        with timed("read a small file"):
            await box.read_file("small")
    if len(times["CPU-bound Python"]) < 3:
        times["CPU-bound Python"].append(float((await box.exec(["python", "-c", BUSY])).stdout))
    await provider.sample_cleanup("bench", config, environments, False)


async def compare(config):
    providers = {DockerSandboxEnvironment: defaultdict(list), VmSandbox: defaultdict(list)}
    with sandbox_lifecycle_scope():
        for provider in providers:
            await provider.task_init("bench", config)
            await one_round(provider, config, defaultdict(list, {"CPU-bound Python": [0] * 3}))  # unmeasured
        for _ in range(ROUNDS):
            for provider, times in providers.items():
                await one_round(provider, config, times)
        print(
            f"\nOurs, on {await shared_state.current().accelerator()}, against native Docker; "
            f"medians of {ROUNDS} rounds"
        )
        for provider in providers:
            await provider.task_cleanup("bench", config, True)
    print(f"{'':36} {'Docker':>9} {'ours':>9} {'ratio':>6} {'goal':>5}")
    for name, goal in GOALS.items():
        theirs, ours = (statistics.median(times[name]) for times in providers.values())
        missed = "  MISSED" if goal and ours / theirs > goal else ""
        print(f"{name:36} {theirs * 1000:6.0f} ms {ours * 1000:6.0f} ms {ours / theirs:6.2f} {goal or '':>5}{missed}")


def latency(folder):
    with native_docker() as env, contextlib.closing(asyncio.run(bundled.layout())) as image:
        os.environ.update(env)
        archive = f"docker-archive:{folder}/image.tar:vmsweep/python"
        subprocess.run(["skopeo", "copy", "-q", f"oci:{image.path}", archive], check=True)
        subprocess.run(["docker", "load", "-q", "-i", folder / "image.tar"], check=True)
        asyncio.run(compare(str(write(folder / "compose.yaml", COMPOSE))))


async def idle(_):
    async with contextlib.AsyncExitStack() as running:
        boxes = []
        for _ in range(32):
            boxes.append((await running.enter_async_context(sandboxes()))["default"])
            await boxes[-1].exec(BASH)
        vms = descendants(os.getpid(), "qemu")
        await asyncio.sleep(10)
        before = sum(sum(vm.cpu_times()[:2]) for vm in vms)
        await asyncio.sleep(20)
        cores = (sum(sum(vm.cpu_times()[:2]) for vm in vms) - before) / 20
        private = [vm.memory_full_info().uss / 1e6 for vm in vms]
        answered = sum([await output(box, "echo 1") == "1" for box in boxes])
    print(f"\n{len(vms)} idle VMs after 30 s: {cores:.2f} cores in all; {answered} then answered")
    print(f"Private memory per VM: median {statistics.median(private):.0f} MB, most {max(private):.0f} MB; goal 128")


async def restores(_):
    seen, worst = set(), 0.0

    async def lane():
        nonlocal worst
        for _ in range(500 // lanes):
            async with sandboxes() as boxes:
                before = time.time()
                uuid, now = (await output(boxes["default"], "cat /proc/sys/kernel/random/uuid; date +%s.%N")).split()
                worst = max(worst, before - float(now), float(now) - time.time())
                seen.add(uuid)

    lanes = 2
    await asyncio.gather(*(lane() for _ in range(lanes)))
    print(f"\n500 restores, none failed: {len(seen)} different random values; clocks at most {worst:.2f} s out")


async def large_image(folder):
    """Random from run to run, so that no layer is cached, and about as compressible as real ones."""

    def made(name, files):
        data = (random.randbytes(100_000) + bytes(150_000) for _ in range(files))
        return made_images.layer(*(made_images.member(f"{name}/{n}", each) for n, each in enumerate(data)))

    with made_images.registry(folder) as registry:
        shared = [made_images.busybox(), *(made(f"layer{number}", 800) for number in range(5))]
        registry.push("first", shared, Cmd=["sleep", "inf"])
        registry.push("second", [*shared, made("own", 200)], Cmd=["sleep", "inf"])
        async with sandboxes():
            pass  # the guest has been built and booted once, as on any node in use
        for name, what in [
            ("first", f"An image of {sum(map(len, shared)) / 1e9:.2f} GB"),
            ("second", "Another, 50 MB more"),
        ]:
            text = f"services:\n  default: {{image: '{registry.host}/{name}', network_mode: none}}"
            start = time.perf_counter()
            async with sandboxes(write(folder / "compose.yaml", text)) as boxes:
                assert await output(boxes["default"], "wc -c < /layer4/799") == "250000"
                print(f"{what}, from the registry to its first result: {time.perf_counter() - start:.0f} s")


def main():
    parts = {part.__name__: part for part in (latency, idle, restores, large_image)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    if latency in chosen and os.geteuid() != 0:
        sys.exit("The native Docker Engine needs root: run `sudo make bench`, or name the other parts.")
    os.environ.update(VMSWEEP_ALLOW_EMULATION="1", DOCKER_HOST="unix:///nonexistent/docker.sock")
    print(f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB")
    for part in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if asyncio.iscoroutine(work := part(Path(folder))):
                asyncio.run(work)


if __name__ == "__main__":
    main()
