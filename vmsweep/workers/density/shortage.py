"""Decide which VM to move away when a node is about to run out of memory or disk. This module has no side effects.

Each worker knows only its own VMs, yet the largest VM of the whole node should go. So every worker keeps its VMs
paused, and lowers a bar step by step. The first VM that is over the bar is moved, and that ends the shortage for all.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

from vmsweep.records.sandbox.node_load import Level

SMALL_MIB = 256  # A VM that holds less than this is not the cause of a shortage.
FIRST_BAR = 0.25  # The bar starts at this share of the total.
BAR_STEP = 0.7
RECOVERING_MIB = 32  # If this much has been freed since the last look, some VM is ending, and no other need go yet.
LAST_RESORT_STEPS = 10  # Other workers get this many more steps, before a reserved or a small VM is moved.

T = TypeVar("T")


class Shortage:
    """This follows the level of one resource."""

    def __init__(self) -> None:
        self.must_pause_all = False
        """No busy VM may run, until some VM has been moved."""
        self.is_tight = False
        """Only one busy VM may run at a time, so that its command can end and free what it holds."""
        self._steps = 0
        self._late_steps = 0
        self._last_free = 0

    def step(self, level: Level, held_mib: Mapping[T, int], reserved: Collection[T]) -> T | None:
        """Take a new reading, and return the VM that is to be moved now, if any."""
        change, self._last_free = level.free_mib - self._last_free, level.free_mib
        # A level that falls fast could pass two marks between two readings.
        self.is_tight = level.above("pause") + 2 * min(change, 0) < 0
        largest = max(held_mib.values(), default=0)
        # A worker's only VM runs on if it is small, since something else must have filled the node.
        self.must_pause_all = level.above("move") < 0 and (largest >= SMALL_MIB or len(held_mib) > 1)
        if not self.must_pause_all or change > RECOVERING_MIB:
            self._steps = self._late_steps = 0
            return None

        bar = max(SMALL_MIB, FIRST_BAR * level.total_mib * BAR_STEP**self._steps)
        self._steps += 1
        if bar == SMALL_MIB:
            self._late_steps += 1
        candidates = [vm for vm, held in held_mib.items() if held >= bar and vm not in reserved]
        if not candidates and self._late_steps > LAST_RESORT_STEPS:
            candidates = [vm for vm in held_mib if vm not in reserved or held_mib[vm] == largest]
        if not candidates:
            return None
        self._steps = self._late_steps = 0
        return max(candidates, key=held_mib.__getitem__)
