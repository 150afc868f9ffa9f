"""Test the KVM path on a machine that may have no KVM, by running vmsweep inside one of its own emulated VMs.

The emulated processor offers AMD-V, so the outer guest can load kvm_amd. This shows function, not speed. The inner QEMU
is Debian 13's, so the test also covers a later QEMU than Debian 12's.
"""

import contextlib
import io
import json
import tarfile
from pathlib import Path

import pytest

import vmsweep
from tests.support.common import output, sandboxes, write
from tests.support.made_images import busybox, docker_archive, layer, member
from vmsweep.common.hashing import fingerprint
from vmsweep.vm_images import debian, guest_system, required_programs
from vmsweep.vm_images.cache import cache_store
from vmsweep.workers.vm import accelerator

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.kvm, pytest.mark.timeout(3600)]

LIBRARIES = ["docker", "httpx", "platformdirs", "psutil", "pydantic", "tenacity", "zstandard"]
PACKAGES = [
    *" ".join(required_programs.DEBIAN_PACKAGES.values()).split(),
    "python3",
    *(f"python3-{name}" for name in LIBRARIES),
]
INNER = """
import asyncio, json, os, pathlib, time
from vmsweep.records.sandbox.stack import Stack, TaskFiles
from vmsweep.records.sandbox.vm_limits import VmSize
from vmsweep.vm_images.images import pinning
from vmsweep.workers.vm import accelerator, snapshots, standby
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import ExecReply

SCRIPT = "cat /proc/sys/kernel/random/uuid /sys/devices/system/clocksource/*/available_clocksource; date +%s"
SCRIPT += "; ls /left; touch /left; grep -cwE 'svm|vmx' /proc/cpuinfo"

async def run(vm, script):
    command = {"service": "default", "argv": ["sh", "-c", script], "limit": 1000}
    return (await vm.ask("exec", ExecReply, seconds=900, max_payload=2000, **command))[1].decode()

async def memory(vm, snapshot):
    blocks = os.fstat(snapshot.memory).st_blocks
    await run(vm, "dd if=/dev/zero bs=300M count=1 | { head -c 1; touch /full; sleep 9999; } > /dev/null 2>&1 &")
    await run(vm, "until [ -e /full ]; do sleep 1; done")
    used = vm.seat.usage.held_mib("memory")
    await run(vm, "kill $(pidof dd)")
    for _ in range(300):
        await asyncio.sleep(1)
        if vm.seat.usage.held_mib("memory") < used - 250:
            break
    grown = (os.fstat(snapshot.memory).st_blocks - blocks) * 512 >> 20
    return {"used": used, "freed": used - vm.seat.usage.held_mib("memory"), "snapshot_grew": grown}

async def pause(vm):
    began, before = time.monotonic(), float((await run(vm, "cat /proc/uptime")).split()[0])
    await vm.set_paused(True)
    await asyncio.sleep(30)
    await vm.set_paused(False)
    return time.monotonic() - began - (float((await run(vm, "cat /proc/uptime")).split()[0]) - before)

async def main():
    os.setxattr("/sys/fs/cgroup", "user.delegate", b"1")  # This is how systemd hands a cgroup over.
    chosen = await accelerator.choose(allow_emulation=False)
    stack = Stack(
        compose={"services": {"default": {"image": "inner", "network_mode": "none"}}},
        default="default",
        files=TaskFiles(),
        size=VmSize(memory_mib=1536, cpus=1, disk_gib=1),
        images={"inner": await pinning.resolve("inner", "archive:/inner.tar")},
    )
    seen, stood_by, stand_by = [], [], Vm.stand_by
    Vm.stand_by = lambda vm, *arguments: stood_by.append(vm) or stand_by(vm, *arguments)
    standby.LEAST_IDLE_CORES, standby.MOST_SECONDS = 0, 600  # The outer VM is very slow, and always looks busy.
    async with snapshots.load(stack, chosen, None) as snapshot:
        for _ in range(3):  # The third clone is a standby VM.
            async with snapshot.clone() as vm:
                await asyncio.sleep(2 * standby.DELAY_SECONDS)
                kvm = await vm.monitor.call("query-kvm")
                lines = (await run(vm, SCRIPT)).splitlines()
                seen.append({"kvm": kvm["enabled"], "lines": lines, "now": time.time(), "stood_by": vm in stood_by})
        async with snapshot.clone() as vm:
            groups = pathlib.Path("/sys/fs/cgroup").glob("vmsweep-qemu-*")
            limits = [(each / "memory.max").read_text() for each in groups if (each / "cgroup.procs").read_text()]
            shared = {"cgroup": limits, "memory": await memory(vm, snapshot), "clock_lost": await pause(vm)}
    print(json.dumps({"accelerator": chosen, "clones": seen, **shared}))

asyncio.run(main())
"""
COMPOSE = """
x-vmsweep: {cpus: 1}
services:
  default: {image: outer, privileged: true, pid: host, network_mode: none, mem_limit: 4g, command: sleep inf}
"""


async def test_under_kvm_a_snapshot_is_taken_and_its_clones_run_commands_free_memory_and_pause(new_run, monkeypatch):
    async def emulated():
        return "the outer VM is to be emulated"

    async def build(folder):
        await debian.bootstrap("Building the outer system", PACKAGES, "", folder / "layer.tar")
        return {"name": "outer system of the KVM test"}

    monkeypatch.setattr(accelerator, "why_not_kvm", emulated)
    with (
        contextlib.closing(await cache_store.obtain("test", fingerprint(PACKAGES), build)) as outer,
        contextlib.closing(await guest_system.system()) as system,
    ):
        prebuilt = io.BytesIO()
        with tarfile.open(fileobj=prebuilt, mode="w") as tar:
            tar.add(system.path, f"cache/system/{system.path.name}")
        inner = docker_archive("inner.tar", [busybox()], Cmd=["sleep", "inf"]).read_bytes()
        layers = [(outer.path / "layer.tar").read_bytes(), prebuilt.getvalue(), layer(member("inner.tar", inner))]
        archive = docker_archive("outer.tar", layers, Env=["PATH=/usr/sbin:/usr/bin", "VMSWEEP_CACHE=/cache"])
    monkeypatch.setenv("VMSWEEP_IMAGES", f"outer={archive}")

    source = io.BytesIO()
    with tarfile.open(fileobj=source, mode="w") as tar:
        tar.add(
            Path(vmsweep.__file__).parent, "vmsweep", filter=lambda info: None if "__pycache__" in info.name else info
        )
    async with sandboxes(write("compose.yaml", COMPOSE)) as boxes:
        box = boxes["default"]
        await output(box, "mkdir /src; tar -x -C /src", input=source.getvalue())
        await box.write_file("/src/vmsweep-0.dist-info/METADATA", "Name: vmsweep\nVersion: 0\n")
        await output(box, "nsenter -t 1 -m modprobe kvm_amd; mknod -m 660 /dev/kvm c 10 232; chgrp 36 /dev/kvm")
        report = json.loads(await output(box, "cd /src; python3 -", input=INNER, timeout=3000))
    print(report)

    assert report["accelerator"] == "kvm"
    for clone in report["clones"]:
        _, clocks, now, nested, left = clone["lines"]
        assert clone["kvm"] and "kvm-clock" in clocks
        assert abs(int(now) - clone["now"]) < 60
        assert (nested, "No such file" in left) == ("0", True)
    assert len({clone["lines"][0] for clone in report["clones"]}) == 3
    assert [clone["stood_by"] for clone in report["clones"]] == [False, False, True]
    assert report["memory"]["freed"] > 250 and report["memory"]["snapshot_grew"] < 30
    assert report["clock_lost"] > 25
    assert set(report["cgroup"]) == {f"{(1536 + 1024) << 20}\n"}
