"""Decide from a node's reports how many more jobs it can take. This module has no side effects.

An episode mostly waits for its model, and its VM then uses little. So a node is not filled by the sizes of its VMs. It
takes jobs for as long as it has idle cores, and free memory and disk beyond the marks that are set in
`records/sandbox/node_load.py`. When its VMs then all want more at once, `workers/density` keeps them from harm.
"""

import math
from dataclasses import dataclass

from vmsweep.driver.jobs.scheduler import NEW_VM_MIB, Room
from vmsweep.records.sandbox.node_load import NodeLoad

GROWING_SECONDS = 10  # For this long after a job has got its VM, the reports may not show what it is going to use.
SETTLED_JOB_MIB = 2 * NEW_VM_MIB  # A node is expected to take a further job for each such amount that it can spare.
LEAST_IDLE_SHARE = 0.2  # A node grows only while this share of its cores is idle.
JOBS_PER_IDLE_CORE = 3  # Each report lets this many further jobs start for each idle core.
CROWDED_SECONDS = 0.9  # After one worker has reported a crowd, the node's other workers' reports do not overrule that.


@dataclass
class _Job:
    cost: Room
    is_reserved: bool
    got_vm_at: float = math.inf


class Admission:
    """This follows the jobs and the reports of one node."""

    def __init__(self, least_slots: int, most_slots: int, cores: int, memory_mib: int) -> None:
        """Begin with no jobs. However busy its cores are, the node may have `least_slots` jobs if it has the memory."""
        self._least_slots = least_slots
        self._most_slots = most_slots
        self.slots = least_slots
        """The node may have this many jobs until its next report."""
        self.expected_slots = self._within_bounds(memory_mib // SETTLED_JOB_MIB)
        """The node is expected to have this many jobs when it is full. The cluster is sized by that."""
        self._cores = cores
        self._jobs: dict[int, _Job] = {}
        self._crowded_until = -math.inf
        self._last_grew = -math.inf

    def started(self, job: int, cost: Room, is_reserved: bool, needs_vm: bool = True) -> None:
        self._jobs[job] = _Job(cost, is_reserved, got_vm_at=math.inf if needs_vm else -math.inf)

    def ended(self, job: int) -> None:
        self._jobs.pop(job, None)

    def take_report(self, load: NodeLoad, now: float) -> Room:
        """Set `slots` from one worker's report, and return the node's room for further jobs."""
        for id in load.jobs_with_vm & self._jobs.keys():
            self._jobs[id].got_vm_at = min(self._jobs[id].got_vm_at, now)
        room = Room(load.memory.above("admit"), load.disk.above("admit"))
        for job in self._jobs.values():
            if job.is_reserved or now - job.got_vm_at < GROWING_SECONDS:
                room = room.plus(job.cost, times=-1)
        if load.is_crowded:
            self._crowded_until = now + CROWDED_SECONDS

        # A job that waits for its image or its snapshot leaves the cores idle, and says nothing about the load to come.
        with_vm = sum(job.got_vm_at <= now for job in self._jobs.values())
        has_idle_cores = load.idle_cores >= LEAST_IDLE_SHARE * self._cores and now >= self._crowded_until
        wanted = with_vm + math.ceil(JOBS_PER_IDLE_CORE * load.idle_cores) if has_idle_cores else 0
        self.slots = self._within_bounds(wanted)
        self._expect(
            with_vm, can_grow=has_idle_cores and room.disk_mib >= 0, spare_mib=load.memory.above("admit"), now=now
        )
        return room

    def _expect(self, with_vm: int, can_grow: bool, spare_mib: int, now: float) -> None:
        """Estimate the node's final number of jobs. A moment's load, as when a snapshot is taken, is no sign of it."""
        if can_grow or not with_vm:
            self._last_grew = now
        more = max(0, spare_mib) // SETTLED_JOB_MIB if now - self._last_grew < GROWING_SECONDS else 0
        self.expected_slots = self._within_bounds(with_vm + more)

    def _within_bounds(self, slots: int) -> int:
        return max(self._least_slots, min(self._most_slots, slots))
