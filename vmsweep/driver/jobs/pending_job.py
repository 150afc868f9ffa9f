"""Describe a job that has no id and no worker yet, and group such jobs by the images that they need."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vmsweep.driver.jobs.scheduler import Group, Room
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import EpisodePayload, Job, JobResult, Payload
from vmsweep.records.sandbox.node_load import Scarce
from vmsweep.records.sandbox.stack import Stack

MAX_ATTEMPTS = 3  # One run of a sweep tries a job this often.
MAX_LOSSES = 10  # An attempt that was lost with its node or with other jobs counts against this higher limit instead.
MAX_RESUMES = 100  # An attempt that got the episode further than any before it counts only against this limit.


@dataclass(frozen=True, slots=True)
class PendingJob:
    """A pending job is the driver's description of one attempt, with what it must remember of earlier attempts."""

    cell: Cell
    row: Row
    epoch: int
    stack: Stack | None
    payload: Payload = field(default_factory=EpisodePayload)
    failures: int = 0
    """This many earlier attempts failed in a way that may be the job's own fault."""
    losses: int = 0
    """This many earlier attempts were lost through no fault of the job's."""
    resumes: int = 0
    """This many earlier attempts failed after they had got the episode further."""
    alone: bool = False
    """The job needs a worker of its own, because it may have crashed a shared one."""
    avoid: tuple[str, ...] = ()
    """The job has failed on these nodes."""
    moved_for: frozenset[Scarce] = frozenset()
    """An earlier attempt was ended because its node was short of these."""

    @property
    def key(self) -> EpisodeKey:
        return self.cell.key(self.row, self.epoch)

    @property
    def title(self) -> str:
        """Name the job's cell and sample for a message."""
        return f"{self.cell.title}, sample {self.row.sample.id}"

    @property
    def has_failed_before(self) -> bool:
        return bool(self.failures or self.losses or self.resumes)

    # The scheduler reads the next three properties. Its protocol `Needs` explains them.

    @property
    def snapshot(self) -> str | None:
        return self.row.stack

    @property
    def lane(self) -> str:
        return self.cell.id

    @property
    def reserved(self) -> Room:
        if not (self.stack and self.moved_for):
            return Room()
        size = self.stack.vm_size()
        vms = self.cell.vms if self.payload.runs_agent else self.cell.check_vms
        return Room(size.memory_mib * vms, size.disk_gib * 1024 * vms if "disk" in self.moved_for else 0)

    def retry_after(self, failed: JobResult) -> "PendingJob | None":
        """Return the next attempt at this job, or None if its attempts are used up."""
        if failed.made_progress:  # A long episode meets more failures, and must not be likelier to end as an error.
            following = replace(self, resumes=self.resumes + 1)
        elif failed.blameless:
            following = replace(self, losses=self.losses + 1)
        else:
            following = replace(self, failures=self.failures + 1)
        if failed.moved_for:
            following = replace(following, moved_for=self.moved_for | {failed.moved_for})
        may_go_on = following.failures < MAX_ATTEMPTS and following.losses < MAX_LOSSES
        return following if may_go_on and following.resumes < MAX_RESUMES else None

    def job(self, id: int, payload: Payload | None = None) -> Job:
        """Return the job as a worker gets it, with this payload in place of its own if one is given."""
        return Job(
            id,
            self.cell.id,
            self.cell.spec,
            self.row.sample,
            self.epoch,
            self.stack,
            payload or self.payload,
            is_reserved=bool(self.moved_for),
        )


Peers = list[tuple[Cell, Row]]
"""These rows run close together: one sample in every cell of its task, and the sample at that place in other tasks."""
Backlog = dict[Group[PendingJob], Iterator[PendingJob]]
"""Each group comes with the iterator of its jobs. Only the dispatcher advances one, since that may write."""


def peers_in_order(cells: Sequence[Cell]) -> list[Peers]:
    """Align the cells' rows by their ids, since a split may lack a row or have its rows in another order."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    found: dict[int, Peers] = defaultdict(list)
    for cell in cells:
        place_of_id = places[cell.spec.task]
        for row in cell.rows:
            place = place_of_id.setdefault(str(row.sample.id), len(place_of_id))
            found[place].append((cell, row))
    return list(found.values())


def grouped(
    work: Iterable[tuple[Peers, int]], stacks: Mapping[str, Stack], jobs: Callable[[Peers], Iterator[PendingJob]]
) -> Backlog:
    """Group the work by the images that it needs. `work` pairs each set of peers with its number of jobs."""
    # An image that is not pinned yet goes by its name.
    digests = {
        key: [stack.images[name].digest if name in stack.images else name for name in stack.image_names]
        for key, stack in stacks.items()
    }
    members: dict[frozenset[str], list[Peers]] = defaultdict(list)
    sizes: Counter[frozenset[str]] = Counter()
    for peers, size in work:
        if size:
            images = frozenset(digest for _, row in peers for digest in digests.get(row.stack or "", ()))
            members[images].append(peers)
            sizes[images] += size

    backlog: Backlog = {}
    for images, all_peers in members.items():
        keys = frozenset(row.stack for peers in all_peers for _, row in peers if row.stack and row.stack in stacks)
        backlog[Group(images, sizes[images], stacks=keys)] = itertools.chain.from_iterable(map(jobs, all_peers))
    return backlog
