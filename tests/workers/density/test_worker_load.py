"""A worker tells the driver when its own thread is overloaded, and when a job has lost its VM to a move."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vmsweep.workers.density import governor
from vmsweep.workers.density.seat import TENANT, Tenant
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm.errors import VmMoved


def test_a_worker_is_crowded_for_as_long_as_its_own_thread_is_nearly_full(monkeypatch):
    clock = SimpleNamespace(now=0, used=0, monotonic=lambda: clock.now, thread_time=lambda: clock.used)
    monkeypatch.setattr(governor, "time", clock)
    watching, reports = governor.Governor(), []
    for share in (0.1, 0.9, 0.1):
        clock.now += 1
        clock.used += share
        reports.append(watching.load().is_crowded)
    assert reports == [False, True, False]


async def test_every_job_that_waits_for_a_snapshot_counts_as_moved_if_the_vm_that_takes_it_is():
    shared, tenants = SharedState(), [Tenant(), Tenant()]

    @contextlib.asynccontextmanager
    async def moved_away():
        raise VmMoved("disk")
        yield

    async def job(tenant):
        TENANT.set(tenant)
        with pytest.raises(VmMoved):
            async with shared.lend("key", moved_away):
                pass

    await asyncio.gather(*map(job, tenants))
    assert [tenant.moved_for for tenant in tenants] == ["disk", "disk"]
