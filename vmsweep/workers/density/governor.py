"""Watch one process's VMs, give the busy ones turns on the processors, and move one away before the node is full."""

import asyncio
import contextlib
import contextvars
import resource
import time
import weakref
from collections.abc import AsyncIterator, Iterator

from vmsweep.common import capacity
from vmsweep.records.sandbox.node_load import NodeLoad, Scarce
from vmsweep.workers.density import cpu_turns
from vmsweep.workers.density.gauges import IdleCores, NodeLevels, QemuUsage
from vmsweep.workers.density.seat import GovernedVm, VmSeat
from vmsweep.workers.density.shortage import Shortage

TICK_SECONDS = 0.2
BUSY_SHARE = 0.3  # A VM is busy if it has wanted this much of a core since the last tick.
IDLE_SHARE = 0.01  # A VM that has had less than this is not busy, however long it has waited for that little.
TIGHT_TURN_SECONDS = 30  # When memory is tight, a turn is long enough for most commands to end and free their share.
AVERAGE_WEIGHT = 0.2  # Each tick has this weight in the moving average, which thus covers about a second.
MOST_LOOP_SHARE = 0.6  # A worker whose own event loop is busier than this asks for no further job.
MOST_OPEN_FILES = 65_536


class Governor:
    def __init__(self) -> None:
        self._cores = capacity.cores()
        self.snapshot_turns = asyncio.Semaphore(self._cores)
        """Whoever takes a snapshot holds this. With more at once, all would be late, and each would hold its memory."""
        self._starting = asyncio.Semaphore(self._cores)
        self._seats: dict[VmSeat, None] = {}
        self._contenders: dict[VmSeat, None] = {}
        """These VMs want a turn, in the order in which they began to."""
        self._places = self._cores
        self._levels = NodeLevels()
        self._shortages: dict[Scarce, Shortage] = {"memory": Shortage(), "disk": Shortage()}
        self._idle_by_tick = IdleCores(self._cores)
        self._idle_by_report = IdleCores(self._cores)
        self._waiting = 0.0
        """This is a moving average of the number of VMs that wait for a turn."""
        self._loop_use = time.monotonic(), time.thread_time()
        self._last_tick = 0.0
        self._timer: asyncio.TimerHandle | None = None
        # Each VM takes about ten descriptors, and many systems allow a process only 1,024 unless it asks for more.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_OPEN_FILES)), hard))

    @contextlib.contextmanager
    def seated(self, vm: GovernedVm, usage: QemuUsage) -> Iterator[VmSeat]:
        """Govern a running VM while the block runs."""
        seat = VmSeat(vm, usage)
        self._seats[seat] = None
        if self._timer is None:
            self._last_tick = time.monotonic()
            self._await_tick()
        try:
            yield seat
        finally:
            del self._seats[seat]
            self._contenders.pop(seat, None)
            seat.close()
            self._give_turns()

    @contextlib.asynccontextmanager
    async def admission(self) -> AsyncIterator[None]:
        """Wait until the node has room for a VM, which is to start in the block. This serves a plain `inspect eval`."""
        async with self._starting:
            while self._seats and not self._has_room():
                await asyncio.sleep(TICK_SECONDS)
            yield

    @property
    def has_more_vms_than_cores(self) -> bool:
        return len(self._seats) > self._cores

    @property
    def _is_crowded(self) -> bool:
        """Tell whether more VMs have lately been waiting for a turn than can have one."""
        return bool(self._seats) and self._waiting > self._places

    def _has_room(self) -> bool:
        is_crowded = self._is_crowded and len(self._seats) >= 2 * self._cores
        return not is_crowded and self._levels.have_room()

    @contextlib.asynccontextmanager
    async def command(self, seat: VmSeat) -> AsyncIterator[None]:
        """Wait until the VM has a turn, and then run a command in the block. Its timeout thus starts with its turn."""
        seat.commands += 1
        seat.served_seconds = 0
        try:
            if seat in self._seats and seat.may_pause:
                self._contenders[seat] = None
                self._give_turns()
                await seat.may_run.wait()
            yield
        finally:
            seat.commands -= 1
            # If the command has left a busy process behind, the next tick finds that out.
            if not seat.commands and seat.may_run.is_set() and seat in self._contenders:
                self._withdraw(seat)
                self._give_turns()

    def exempt(self, seat: VmSeat) -> None:
        """Never hold this VM again."""
        seat.may_pause = False
        self._withdraw(seat)

    def load(self) -> NodeLoad:
        """Describe the node for the driver, which decides from that whether to send further jobs."""
        levels = self._levels.read()
        # All of a worker's jobs share one thread, which can be overloaded on a node that has idle cores.
        (then, used_before), self._loop_use = self._loop_use, (time.monotonic(), time.thread_time())
        is_loop_full = self._loop_use[1] - used_before > MOST_LOOP_SHARE * (self._loop_use[0] - then)
        idle_cores = self._idle_by_report.since_last_reading()
        return NodeLoad(levels["memory"], levels["disk"], idle_cores, is_crowded=self._is_crowded or is_loop_full)

    def _await_tick(self) -> None:
        # The ticks get an empty context, or they would keep alive all that belongs to the first VM's sample.
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        self._timer = None
        if not self._seats:
            return
        self._await_tick()
        now = time.monotonic()
        seconds, self._last_tick = now - self._last_tick, now
        self._measure_processors(seconds)
        self._relieve_shortages()
        self._give_turns()
        waiting = sum(not seat.has_turn for seat in self._contenders)
        self._waiting += AVERAGE_WEIGHT * (waiting - self._waiting)

    def _measure_processors(self, seconds: float) -> None:
        """Find out which of the running VMs are busy, and how many busy VMs the node has cores for."""
        running, all_ran, all_waited = 0, 0.0, 0.0
        for seat in self._seats:
            if seat.should_pause or not seat.may_pause:
                continue
            ran, waited = seat.usage.cpu_seconds()
            is_new_turn = seat.has_turn and not seat.turn_seconds  # It may have begun only a moment ago.
            seat.is_busy = ran + waited >= BUSY_SHARE * seconds and ran >= IDLE_SHARE * seconds
            if seat.is_busy:
                running += 1
                all_ran += ran
                all_waited += waited
                self._contenders[seat] = None
            elif seat.has_turn and not is_new_turn:
                self._withdraw(seat)
            if seat.has_turn:
                seat.turn_seconds += seconds
                seat.served_seconds += seconds
        idle_cores = self._idle_by_tick.since_last_reading()
        self._places = cpu_turns.places(self._places, running, all_ran, all_waited, idle_cores, self._cores)

    def _relieve_shortages(self) -> None:
        for scarce, level in self._levels.read().items():
            seats = list(self._seats) if level.above("move") < 0 else []
            held = {seat: seat.usage.held_mib(scarce) for seat in seats}
            reserved = {seat for seat in seats if seat.tenant.is_reserved}
            if moved := self._shortages[scarce].step(level, held, reserved):
                moved.tenant.moved_for = scarce
                moved.vm.end_for_lack_of(scarce)

    def _give_turns(self) -> None:
        places, turn_seconds = self._places, cpu_turns.TURN_SECONDS
        if any(shortage.must_pause_all for shortage in self._shortages.values()):
            places = 0
        elif any(shortage.is_tight for shortage in self._shortages.values()):
            places, turn_seconds = 1, TIGHT_TURN_SECONDS
        chosen = set(cpu_turns.choose(list(self._contenders), places, turn_seconds))
        for seat in self._contenders:
            if seat not in chosen:
                # A VM that has been idle need not be paused, as long as its command does not start.
                seat.hold(pause=seat.is_busy or seat.has_turn)
                seat.has_turn = False
            elif not seat.has_turn:
                seat.has_turn, seat.turn_seconds = True, 0
                seat.let_run()

    def _withdraw(self, seat: VmSeat) -> None:
        """Let a VM run without a turn, since it needs next to no processor."""
        self._contenders.pop(seat, None)
        seat.has_turn = seat.is_busy = False
        seat.let_run()


_governors: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Governor] = weakref.WeakKeyDictionary()


def current() -> Governor:
    """Return the governor of the running event loop."""
    loop = asyncio.get_running_loop()
    if loop not in _governors:
        _governors[loop] = Governor()
    return _governors[loop]
