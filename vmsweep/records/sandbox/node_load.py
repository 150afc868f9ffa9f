"""Describe how full a node is, and say at which marks it takes no more jobs, pauses its VMs or moves one away."""

from dataclasses import dataclass
from typing import Literal

Scarce = Literal["memory", "disk"]
"""A node can run out of these. A shortage of processor time only makes VMs wait."""

# Each mark is a share of the total, which is kept between a least and a most number of MiB.
_MARKS: dict[Scarce, dict[str, tuple[float, int, int]]] = {
    "memory": {"admit": (0.25, 1024, 1 << 30), "pause": (0.14, 640, 1 << 30), "move": (0.05, 320, 1 << 30)},
    "disk": {"admit": (0.3, 0, 6144), "pause": (0.2, 0, 4096), "move": (0.1, 0, 2048)},
}


@dataclass(frozen=True)
class Level:
    """A level says how much of a node's memory, or of the disk that holds its VMs' disks, is free."""

    resource: Scarce
    free_mib: int
    total_mib: int

    def above(self, mark: Literal["admit", "pause", "move"]) -> int:
        """Return how many MiB are free beyond the mark. The number is negative once the mark has been passed."""
        share, least, most = _MARKS[self.resource][mark]
        return self.free_mib - min(max(round(share * self.total_mib), least), most)


@dataclass(frozen=True)
class NodeLoad:
    """Each worker that runs VMs sends this about once a second."""

    memory: Level
    disk: Level
    idle_cores: float
    """The node's cores were this idle, in sum, since the last report."""
    is_crowded: bool
    """This worker's own thread is busy, or more of its VMs have lately waited for a processor than have had one."""
    jobs_with_vm: frozenset[int] = frozenset()
    """These of the worker's running jobs have got their VM."""
