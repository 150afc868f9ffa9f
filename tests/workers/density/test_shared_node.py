"""VMs share a node: each costs what it uses, and a pause or a move changes no result."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import psutil
import pytest
from inspect_ai.util import time_limit

from tests.support.common import eventually, output, sandboxes
from vmsweep.records.sandbox.node_load import Level
from vmsweep.tasks.sandbox import commands
from vmsweep.workers.density import cgroups, cpu_turns, gauges
from vmsweep.workers.vm.errors import VmLost

pytestmark = pytest.mark.vm


def held(box, resource="memory"):
    return box.session.vm.seat.usage.held_mib(resource)


async def until(condition):
    await asyncio.to_thread(eventually, condition, 180)


async def test_freed_memory_goes_back_to_the_host_and_harms_neither_the_snapshot_nor_the_memory_in_use():
    async with sandboxes() as boxes:
        box = boxes["default"]
        qemu = psutil.Process(boxes["default"].session.vm.pid)
        snapshot = next(each for each in Path(f"/proc/{qemu.pid}/fd").iterdir() if "memfd" in os.readlink(each))
        blocks = snapshot.stat().st_blocks
        kept = await output(box, "head -c 20M /dev/urandom > /dev/shm/kept; md5sum /dev/shm/kept")
        await output(box, """python -c 'import time; x = b"x" * 600_000_000; time.sleep(999)' & echo $! > pid""")
        await until(lambda: held(box) > 570)
        await output(box, "kill $(cat pid)")
        await until(lambda: held(box) < 250)
        assert (snapshot.stat().st_blocks - blocks) * 512 < 30 << 20
        assert await output(box, "md5sum /dev/shm/kept") == kept
        with pytest.raises(PermissionError):
            snapshot.write_bytes(b"poison")


@pytest.mark.slow
async def test_an_idle_guest_gives_back_the_files_that_it_has_cached():
    async with sandboxes() as boxes:
        box = boxes["default"]
        await output(box, "head -c 1200M /dev/zero > large")
        assert held(box) > 1100
        await until(lambda: held(box) < 600)
        assert await output(box, "wc -c < large") == str(1200 << 20)


async def test_a_pause_stops_every_clock_that_could_time_a_command_out(monkeypatch):
    spin = "timeout 5 sh -c 'until [ -e end ]; do :; done' && echo in time"
    async with sandboxes() as boxes:
        box, vm = boxes["default"], boxes["default"].session.vm
        with time_limit(7), commands.fail_after(box, 7):
            running = asyncio.ensure_future(box.exec(["sh", "-c", spin], timeout=6))
            await until(lambda: vm.seat.has_turn)
            with monkeypatch.context() as patched:
                patched.setattr(cpu_turns, "choose", lambda *_: [])
                ending = asyncio.ensure_future(output(box, "touch end"))
                await until(lambda: vm.channel.is_paused)
                await asyncio.sleep(8)
                assert not running.done()
            assert (await running).stdout == "in time\n"
            await ending
        before = time.time()
        assert float(await output(box, "date +%s.%N")) > before - 1
        await box.session.close(interrupted=False)
        assert box.session.record.paused_seconds >= 8


@pytest.mark.parametrize(
    ("resource", "grow"),
    [("memory", "tail /dev/zero"), ("disk", "while :; do head -c 50M /dev/zero >> large; sync; done")],
    ids=["memory", "disk"],
)
async def test_the_vm_that_fills_the_node_is_moved_and_its_neighbour_goes_on(resource, grow, monkeypatch):
    async with contextlib.AsyncExitStack() as running:
        hog, neighbour = [(await running.enter_async_context(sandboxes()))["default"] for _ in range(2)]
        read = gauges.NodeLevels.read

        def small_node(levels):
            return read(levels) | {resource: Level(resource, 800 - held(hog, resource), 4096)}

        monkeypatch.setattr(gauges.NodeLevels, "read", small_node)
        with pytest.raises(VmLost, match=f"moved, because its node was running out of {resource}"):
            await hog.exec(["sh", "-c", grow], timeout=300)
        await until(lambda: held(hog, resource) == 0)
        assert await output(neighbour, "echo unharmed") == "unharmed"
        assert (hog.session.record.broke, neighbour.session.record.lost) == (None, None)


async def test_qemu_has_a_cgroup_with_limits_which_goes_with_it():
    if not cgroups.parents():
        pytest.skip("this process may make no cgroup")
    async with sandboxes() as boxes:
        qemu = psutil.Process(boxes["default"].session.vm.pid)
        size = boxes["default"].session.record.size
        folders = {name: parent / f"vmsweep-qemu-{qemu.pid}" for name, parent in cgroups.parents().items()}
        assert {(folder / "cgroup.procs").read_text() for folder in folders.values()} == {f"{qemu.pid}\n"}
        limit = next(filter(Path.exists, (folders["memory"] / f"memory.{name}" for name in ("max", "limit_in_bytes"))))
        assert int(limit.read_text()) >> 20 == size.memory_mib + cgroups.QEMU_MIB
        assert Path(f"/proc/{qemu.pid}/oom_score_adj").read_text() == "1000\n"
    await until(lambda: not any(map(Path.exists, folders.values())))


async def test_a_containers_first_process_can_print_without_end_though_docker_has_been_stopped():
    async with sandboxes() as boxes:
        flood = "head -c 3M /dev/zero > /proc/1/fd/1 && head -c 3M /dev/zero > /proc/1/fd/2 && echo done"
        assert await output(boxes["default"], flood, timeout=120) == "done"
