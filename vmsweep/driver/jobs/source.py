"""A job that is yet to be given an id and a worker, and the book that hands such jobs to the dispatcher."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from inspect_ai.dataset import Sample

from vmsweep.driver.folder.attempts import EpisodeKey
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.scheduler import Group, Turn
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.progress import Progress
from vmsweep.records.events import Event
from vmsweep.records.jobs import Job, JobKind, JobResult
from vmsweep.records.sandbox.stack import Stack

MAX_ATTEMPTS = 3  # of one job, in one run of the sweep
MAX_LOSSES = 10  # likewise, of attempts that went down with their node or a neighbour


@dataclass(frozen=True, slots=True)
class PendingJob:
    cell: Cell
    row: Row
    epoch: int
    stack: Stack | None
    kind: JobKind = "episode"
    input: Sample | None = None
    """Of a grade job or a check."""
    changes: bytes | None = None
    failures: int = 0
    losses: int = 0
    alone: bool = False
    avoid: tuple[str, ...] = ()
    """The nodes on which it has failed."""
    episode: bytes | None = None
    """Of a score job."""

    @property
    def key(self) -> EpisodeKey:
        return self.cell.id, str(self.row.sample.id), self.epoch

    @property
    def snapshot(self) -> str | None:
        return self.row.stack

    @property
    def lane(self) -> str:
        return self.cell.id

    @property
    def memory_mib(self) -> int:
        return self.stack.size.memory_mib if self.stack else 0

    @property
    def vms(self) -> int:
        return self.cell.vms if self.kind == "episode" else 1

    def again(self, failed: JobResult) -> "PendingJob | None":
        following = replace(
            self, failures=self.failures + (not failed.blameless), losses=self.losses + failed.blameless
        )
        return following if following.failures < MAX_ATTEMPTS and following.losses < MAX_LOSSES else None

    def job(self, id: int) -> Job:
        sample = self.input.model_copy(update={"id": id}) if self.input else self.row.sample
        cell = self.cell
        return Job(id, self.kind, cell.id, cell.recipe, sample, self.epoch, self.stack, self.changes, self.episode)


Peers = list[tuple[Cell, Row]]
"""One sample in every cell of its task, beside the sample at that place in each other task."""


def aligned(cells: Sequence[Cell]) -> list[Peers]:
    """By id, since a split may lack a row or have them in another order."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    found: dict[int, Peers] = defaultdict(list)
    for cell in cells:
        known = places[cell.recipe.task]
        for row in cell.rows:
            found[known.setdefault(str(row.sample.id), len(known))].append((cell, row))
    return list(found.values())


def groups(
    work: Iterable[tuple[Peers, int]], stacks: Mapping[str, Stack], jobs: Callable[[Peers], Iterator[PendingJob]]
) -> list[Group[PendingJob]]:
    """By their images. `work` has each one's number of jobs."""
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
    return [
        Group(
            images,
            sizes[images],
            itertools.chain.from_iterable(map(jobs, own)),
            stacks=frozenset(row.stack for peers in own for _, row in peers if row.stack and row.stack in stacks),
        )
        for images, own in members.items()
    ]


class JobSource(Protocol):
    progress: Progress
    budget: Budget

    def backlog(self, stacks: Mapping[str, Stack]) -> list[Group[PendingJob]]: ...

    def turn(self, ticket: PendingJob) -> Turn: ...

    def stop(self, reason: str, model: str | None = None, cell: str | None = None) -> None:
        """Start no further episode: of this model, of this cell, or at all."""

    def started(self, ticket: PendingJob, node: str) -> None: ...

    def tell(self, ticket: PendingJob, event: Event) -> None: ...

    def put_off(self, ticket: PendingJob, cause: str, node: str) -> None:
        """Undo `started` for a job that could not begin, and must wait. It counts as no attempt."""

    def finished(self, ticket: PendingJob, result: JobResult, node: str) -> list[PendingJob]:
        """Record the attempt, and return the jobs that can now run."""
