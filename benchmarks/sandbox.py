"""Measure the VM sandbox: its latency against Inspect's Docker sandbox, idle VMs, restores and large images.

Usage: python -m benchmarks.sandbox [PART ...]. docs/reference/performance.md gives the method and the latest figures.
"""

import asyncio
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment
from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope

from tests.support import made_images
from tests.support.common import output, sandboxes, write
from tests.support.machines.native_docker import COMPOSE, docker_with_bundled_image
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.sandbox.provider import VmSandbox

ROUNDS = 9
CPU_BOUND_ROUNDS = 3
BASH = ["bash", "-c", "echo hi"]
BUSY = "import time; t = time.perf_counter(); sum(i * i for i in range(3_000_000)); print(time.perf_counter() - t)"
# Each goal is the highest acceptable ratio of the VM sandbox's time to Docker's.
GOALS = {
    "fresh sandbox, to the first result": 0.15,
    "of which before the command": None,
    "the same with no standby VM": None,
    "true": 0.6,
    "bash -c 'echo hi'": 0.8,
    "write a small file": 0.5,
    "read a small file": 0.5,
    "episode": 0.6,
    "CPU-bound Python": None,
}


async def one_round(provider, config, times, *, cpu_bound):
    """Time each operation with one provider, and append the seconds to the operation's list in `times`."""

    @contextlib.contextmanager
    def timed(name):
        start = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - start)

    with timed("episode"):
        environments = await provider.sample_init("bench", config, {})
        box = environments["default"]
        if provider is VmSandbox:
            box.session.note_agent_request()  # This makes the clean-up include the health check.
        for _ in range(20):
            assert (await box.exec(BASH)).stdout == "hi\n"
        for name in "ab":
            await box.write_file(name, name * 1000)
            assert await box.read_file(name) == name * 1000
        await provider.sample_cleanup("bench", config, environments, False)

    with timed("fresh sandbox, to the first result"):
        with timed("of which before the command"):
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
    if cpu_bound:
        times["CPU-bound Python"].append(float((await box.exec(["python", "-c", BUSY])).stdout))
    await provider.sample_cleanup("bench", config, environments, False)

    # The first sandbox here takes the standby VM, and the second follows too soon for there to be another.
    first = await provider.sample_init("bench", config, {})
    with timed("the same with no standby VM"):
        second = await provider.sample_init("bench", config, {})
        assert (await second["default"].exec(["true"])).success
    for environments in (first, second):
        await provider.sample_cleanup("bench", config, environments, False)


async def compare(config):
    providers = {DockerSandboxEnvironment: defaultdict(list), VmSandbox: defaultdict(list)}
    with sandbox_lifecycle_scope():
        for provider in providers:
            await provider.task_init("bench", config)
            await one_round(provider, config, defaultdict(list), cpu_bound=False)  # This round only warms up.
        for number in range(ROUNDS):
            for provider, times in providers.items():
                await one_round(provider, config, times, cpu_bound=number < CPU_BOUND_ROUNDS)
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
    """Time the same operations through both providers."""
    with docker_with_bundled_image(folder):
        asyncio.run(compare(str(write(folder / "compose.yaml", COMPOSE))))


async def share_of_a_core(processes, seconds):
    """Wait, and return the share of a core that each of the processes has used meanwhile, on average."""

    def used():
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    before = used()
    await asyncio.sleep(seconds)
    return (used() - before) / seconds / len(processes)


async def idle(_):
    """Measure the CPU and the memory that 32 idle VMs use."""
    async with contextlib.AsyncExitStack() as running:
        boxes = []
        for _ in range(32):
            boxes.append((await running.enter_async_context(sandboxes()))["default"])
            await boxes[-1].exec(BASH)
        vms = [psutil.Process(box.session.vm.pid) for box in boxes]
        await asyncio.sleep(20)
        early = await share_of_a_core(vms, 40)
        private = [vm.memory_full_info().uss / 1e6 for vm in vms]
        later = await share_of_a_core(vms, 120)
        answered = sum([await output(box, "echo 1") == "1" for box in boxes])
    print(f"\n{len(vms)} idle VMs, of which {answered} then answered")
    print(f"Share of a core each: {early:.2%} from 20 to 60 s, {later:.2%} from 60 to 180 s (goal 0.3%)")
    print(f"Private memory per VM: median {statistics.median(private):.0f} MB, most {max(private):.0f} MB; goal 128")


async def freed(_):
    """Measure what the host still holds for a guest that has used and freed 800 MB."""
    async with sandboxes() as boxes:
        qemu = psutil.Process(boxes["default"].session.vm.pid)
        snapshot = next(each for each in Path(f"/proc/{qemu.pid}/fd").iterdir() if "memfd" in os.readlink(each))
        before = snapshot.stat().st_blocks * 512 / 1e6
        await output(boxes["default"], """python -c 'b"x" * 800_000_000'""")
        await asyncio.sleep(30)
        private = (qemu.memory_info().rss - qemu.memory_info().shared) / 1e6
        grown = snapshot.stat().st_blocks * 512 / 1e6 - before
    print(f"\n800 MB freed: {private:.0f} MB private, {grown:.0f} MB more in a {before:.0f} MB snapshot (goal 200)")


async def restores(_):
    """Restore one snapshot many times, and check that each VM has its own random numbers and the right time."""
    count, at_once = 500, 2
    uuids = set()
    clock_errors = [0.0]

    async def restore_in_turn():
        for _ in range(count // at_once):
            async with sandboxes() as boxes:
                before = time.time()
                uuid, now = (await output(boxes["default"], "cat /proc/sys/kernel/random/uuid; date +%s.%N")).split()
                clock_errors.append(max(before - float(now), float(now) - time.time()))
                uuids.add(uuid)

    await asyncio.gather(*(restore_in_turn() for _ in range(at_once)))
    worst = max(clock_errors)
    print(f"\n{count} restores, none failed: {len(uuids)} different random values; clocks at most {worst:.2f} s out")


async def large_image(folder):
    """Time the first use of a large image, and then of a second image that shares most of its layers."""

    def random_layer(name, files):
        """Make a layer that no cache holds, and that is about as compressible as a real one."""
        data = (random.randbytes(100_000) + bytes(150_000) for _ in range(files))
        return made_images.layer(*(made_images.member(f"{name}/{n}", each) for n, each in enumerate(data)))

    with made_images.registry(folder) as registry:
        shared = [made_images.busybox(), *(random_layer(f"layer{number}", 800) for number in range(5))]
        registry.push("first", shared, Cmd=["sleep", "inf"])
        registry.push("second", [*shared, random_layer("own", 200)], Cmd=["sleep", "inf"])
        async with sandboxes():
            pass  # Build and boot the guest system first, as any node in use has done.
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
    parts = {part.__name__: part for part in (latency, idle, freed, restores, large_image)}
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
