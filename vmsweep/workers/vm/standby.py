"""Keep the next clone of a snapshot restored and paused, so that a sandbox need not wait for QEMU to start."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable
from contextlib import AbstractContextManager

from vmsweep.workers.density import governor
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm

DELAY_SECONDS = 1  # The next VM is restored this long after a clone starts, so as not to slow its first commands.

NewVm = Callable[[], AbstractContextManager[Vm]]
_Preparation = asyncio.Task[tuple[Vm, contextlib.ExitStack]]


class Standby:
    """This holds at most one VM that no sample has used. If that VM fails, the caller just restores another."""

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
        """Note that the snapshot has been cloned. From the second time on, plan to restore a standby VM."""
        if self._has_been_cloned and self._timer is None and self._next is None:
            # The VM will belong to no sample, so it must not inherit the current sample's context.
            self._timer = asyncio.get_running_loop().call_later(
                DELAY_SECONDS, self._begin, new_vm, state, service, context=contextvars.Context()
            )
        self._has_been_cloned = True

    def _begin(self, new_vm: NewVm, state: bytes, service: str) -> None:
        self._timer = None
        if governor.current().has_room_to_spare():
            self._next = asyncio.create_task(_prepare(new_vm, state, service))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._next:
            _discard(self._next)


async def _prepare(new_vm: NewVm, state: bytes, service: str) -> tuple[Vm, contextlib.ExitStack]:
    with contextlib.ExitStack() as owned:
        vm = owned.enter_context(new_vm())
        await vm.stand_by(state, service)
        return vm, owned.pop_all()


def _discard(preparation: _Preparation) -> None:
    """End the VM, however far its preparation has got."""
    if not preparation.done():
        preparation.cancel()
    elif not preparation.cancelled() and preparation.exception() is None:
        _, owned = preparation.result()
        owned.close()
