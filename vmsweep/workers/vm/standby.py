"""Keep the next clone of a snapshot restored and paused, so that a sandbox need not wait for QEMU to start.

Such a clone is called a standby VM. A process has at most one, so the node's admission need not count it.
"""

import asyncio
import contextlib
import contextvars
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

from vmsweep.common import capacity
from vmsweep.workers.density import governor
from vmsweep.workers.density.gauges import IdleCores, NodeLevels
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm

DELAY_SECONDS = 1  # The next VM is restored this long after a clone starts, so as not to slow its first commands.
LEAST_IDLE_CORES = 0.5  # No VM is restored ahead of use unless this much of a core was idle during that delay.
# A slower preparation is given up: a job may be waiting for it, and the guest's services run for as long as it lasts.
MOST_SECONDS = 3

NewVm = Callable[[], AbstractContextManager[Vm]]
_Preparation = asyncio.Task[tuple[Vm, contextlib.ExitStack]]


class Standby:
    """This provides the standby VMs of one snapshot. If one fails, the caller just restores another clone."""

    def __init__(self) -> None:
        self._has_been_cloned = False
        self._timer: asyncio.TimerHandle | None = None
        self._next: _Preparation | None = None

    async def take(self, owned: contextlib.ExitStack) -> Vm | None:
        """Return the standby VM, running, and make `owned` its owner. Return None if there is none that works."""
        preparation, self._next = self._next, None
        if preparation is None:
            return None
        owned.callback(_discard, preparation)
        try:
            vm, _ = await preparation
            await vm.wake()
        except (VmLost, GuestFailed, GuestRefused, OSError):
            _discard(preparation)
            return None
        return vm

    def prepare_next(self, new_vm: NewVm, state: bytes, service: str) -> None:
        """Plan a standby VM after a clone has started, except after the first clone, which is often the only one."""
        if self._has_been_cloned and self._timer is None and self._next is None:
            idle = IdleCores(capacity.cores())
            # The VM will belong to no sample, so it must not inherit the current sample's context.
            self._timer = asyncio.get_running_loop().call_later(
                DELAY_SECONDS, self._begin, idle, new_vm, state, service, context=contextvars.Context()
            )
        self._has_been_cloned = True

    def _begin(self, idle: IdleCores, new_vm: NewVm, state: bytes, service: str) -> None:
        self._timer = None
        # A standby VM takes more processor time in all than a plain clone. A node that is filling up needs that time.
        if governor.current().has_more_vms_than_cores:
            return
        if idle.since_last_reading() < LEAST_IDLE_CORES or not NodeLevels().have_room():
            return
        loop = asyncio.get_running_loop()
        if earlier := _latest_by_loop.get(loop):
            earlier.close()
        _latest_by_loop[loop] = self
        self._next = asyncio.create_task(_prepare(new_vm, state, service))

    def close(self) -> None:
        """End the standby VM, and drop the plan for one."""
        if self._timer:
            self._timer.cancel()
        if self._next:
            _discard(self._next)
        self._timer = self._next = None


_latest_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Standby] = weakref.WeakKeyDictionary()


async def _prepare(new_vm: NewVm, state: bytes, service: str) -> tuple[Vm, contextlib.ExitStack]:
    with contextlib.ExitStack() as owned:
        vm = owned.enter_context(new_vm())
        async with asyncio.timeout(MOST_SECONDS):
            await vm.stand_by(state, service)
        return vm, owned.pop_all()


def _discard(preparation: _Preparation) -> None:
    """End the VM, however far its preparation has got."""
    if not preparation.done():
        preparation.cancel()
    elif not preparation.cancelled() and preparation.exception() is None:
        _, owned = preparation.result()
        owned.close()
