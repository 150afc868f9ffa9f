"""Decide which busy VMs may run now. This module has no side effects.

A guest that shares a core runs slowly while its clock runs on, so its commands and tests time out. A paused guest's
clock stands still. So only as many busy VMs run as there are cores for, and the others are paused until their turn.

The workers of a node do not talk to each other. Each judges from how long its own VMs have waited for a core, which
also takes account of other sweeps, of other programs and of a container's quota.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

MOST_WAITING = 0.3  # Fewer VMs run at once if they spend more than this share of their time in waiting for a core.
IDLE_CORES_FOR_ANOTHER = 0.5  # One more VM may run if this much of a core is idle.
TURN_SECONDS = 1.0


@dataclass(eq=False)
class Contender:
    """A contender is a VM that is busy, or that has a command to start."""

    has_turn: bool = False
    turn_seconds: float = 0
    """The VM's present turn has lasted this long."""
    served_seconds: float = 0
    """The VM has had turns for this long since its latest command began."""


C = TypeVar("C", bound=Contender)


def places(before: int, running: int, ran: float, waited: float, idle_cores: float, cores: int) -> int:
    """Return how many VMs may run at once, given how long the `running` ones have just run and waited for a core."""
    if running > 1 and waited > MOST_WAITING * (ran + waited):
        return max(1, min(running - 1, round(running * ran / (ran + waited))))
    return min(cores, before + 1) if idle_cores >= IDLE_CORES_FOR_ANOTHER else before


def choose(contenders: Sequence[C], places: int, turn_seconds: float = TURN_SECONDS) -> list[C]:
    """Return the VMs that are to run. A turn is not cut short, and then those that have been served least go first.

    So a quick command never waits for a long one to end. Of equals, the earlier in `contenders` goes first.
    """

    def rank(each: Contender) -> tuple[bool, float]:
        is_in_turn = each.has_turn and each.turn_seconds < turn_seconds
        return not is_in_turn, each.served_seconds

    return sorted(contenders, key=rank)[:places]
