"""A VM that was restored ahead of use is as fresh as any other, and nothing depends on there being one."""

import asyncio
import os
import time

import pytest

from tests.support.common import alive, descendants, eventually, output, sandboxes
from vmsweep.records.sandbox.node_load import Level
from vmsweep.workers.density import gauges
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.vm import standby
from vmsweep.workers.vm.machine import Vm

pytestmark = pytest.mark.vm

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


async def test_a_node_that_is_nearly_full_keeps_no_standby_vm(standing_by, monkeypatch):
    read = gauges.NodeLevels.read
    monkeypatch.setattr(gauges.NodeLevels, "read", lambda each: read(each) | {"memory": Level("memory", 3000, 16_384)})
    await use_twice()
    await asyncio.sleep(1)
    assert descendants(os.getpid(), "qemu") == []
