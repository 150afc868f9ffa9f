"""A VM that was restored ahead of use is as fresh as any other, and nothing depends on there being one."""

import asyncio
import contextlib
import os
import time

import pytest

from tests.support.common import alive, descendants, eventually, output, sandboxes
from vmsweep.common import capacity
from vmsweep.records.sandbox.node_load import Level
from vmsweep.workers.density import gauges
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.vm import snapshots, standby
from vmsweep.workers.vm.machine import Vm

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("new_run")]

STATE = "echo $$; ls -A; cat /proc/[0-9]*/comm"


@pytest.fixture
def standing_by(monkeypatch):
    """List each VM once it has begun to stand by."""
    vms, stand_by = [], Vm.stand_by

    async def noting(vm, *arguments):
        await stand_by(vm, *arguments)
        vms.append(vm)

    monkeypatch.setattr(Vm, "stand_by", noting)
    monkeypatch.setattr(standby, "DELAY_SECONDS", 0)
    monkeypatch.setattr(standby, "LEAST_IDLE_CORES", 0)
    monkeypatch.setattr(standby, "MOST_SECONDS", 120)
    return vms


async def use_twice():
    """Clone the default snapshot twice, and return the state in which an ordinary clone begins."""
    async with sandboxes() as boxes:
        state = await output(boxes["default"], STATE)
    async with sandboxes():
        return state


async def until(condition):
    return await asyncio.to_thread(eventually, condition, 120)


async def test_a_standby_vm_begins_as_any_clone_does_with_the_right_time_and_its_own_randomness(standing_by):
    ordinary, random = await use_twice(), set()
    for number in range(2):
        await until(lambda: len(standing_by) > number)  # noqa: B023
        await asyncio.sleep(3)
        async with sandboxes() as boxes:
            box = boxes["default"]
            assert box.session.vm is standing_by[number]
            await until(lambda: len(standing_by) > number + 1)  # noqa: B023
            assert await output(box, STATE) == ordinary
            before = time.time()
            assert float(await output(box, "touch mine; date +%s.%N")) > before - 1
            random.add(await box.read_file("/proc/sys/kernel/random/uuid"))
    assert len(random) == 2
    (waiting,) = descendants(os.getpid(), "qemu")
    await shared_state.current().release()
    await until(lambda: not alive([waiting]))


async def test_a_standby_vm_that_has_been_killed_costs_no_sample(standing_by):
    await use_twice()
    await until(lambda: standing_by)
    (waiting,) = descendants(os.getpid(), "qemu")
    waiting.kill()
    async with sandboxes() as boxes:
        assert await output(boxes["default"], "echo fine") == "fine"
        assert boxes["default"].session.record.lost is None


@pytest.mark.parametrize("trouble", ["little memory", "no idle core", "a slow start"])
async def test_no_vm_stands_by_on_a_node_with(trouble, standing_by, monkeypatch):
    if trouble == "little memory":
        read, low = gauges.NodeLevels.read, {"memory": Level("memory", 3000, 16_384)}
        monkeypatch.setattr(gauges.NodeLevels, "read", lambda levels: read(levels) | low)
    elif trouble == "no idle core":
        monkeypatch.setattr(standby, "LEAST_IDLE_CORES", os.cpu_count() + 1)
    else:
        monkeypatch.setattr(standby, "MOST_SECONDS", 0.01)
    await use_twice()
    await asyncio.sleep(1)
    assert (standing_by, descendants(os.getpid(), "qemu")) == ([], [])


async def test_no_vm_stands_by_in_a_worker_with_more_vms_than_cores(standing_by):
    async with contextlib.AsyncExitStack() as running:
        for _ in range(capacity.cores() + 2):
            await running.enter_async_context(sandboxes())
        await asyncio.sleep(1)
        assert len(descendants(os.getpid(), "qemu")) == capacity.cores() + 2


async def test_a_second_snapshots_standby_vm_replaces_the_firsts(standing_by):
    await use_twice()
    await until(lambda: standing_by)
    stack = await shared_state.current().pin(shared_state.current().reader().read(None, {}, None, False))
    async with snapshots.load(stack, await shared_state.current().accelerator(), None) as other:
        for _ in range(2):
            async with other.clone():
                pass
        await until(lambda: len(standing_by) == 2)
        assert [qemu.pid for qemu in descendants(os.getpid(), "qemu")] == [standing_by[1].pid]
