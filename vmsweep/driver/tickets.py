"""A job that is yet to be given an id and a worker, and the book that hands such jobs to the dispatcher."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from inspect_ai.dataset import Sample

from vmsweep.driver.plan import Cell, Row
from vmsweep.driver.progress import Progress
from vmsweep.driver.store import EpisodeKey
from vmsweep.records.events import Event
from vmsweep.records.jobs import Job, JobKind, JobResult
from vmsweep.records.stack import Stack

MAX_ATTEMPTS = 3  # of one job, in one run of the sweep


@dataclass(frozen=True)
class Ticket:
    cell: Cell
    row: Row
    epoch: int
    stack: Stack | None
    kind: JobKind = "episode"
    input: Sample | None = None
    """Of a grade job or a check."""
    changes: bytes | None = None
    failures: int = 0

    @property
    def key(self) -> EpisodeKey:
        return self.cell.id, str(self.row.sample.id), self.epoch

    @property
    def snapshot(self) -> str | None:
        return self.row.stack

    @property
    def memory_mib(self) -> int:
        return self.stack.size.memory_mib if self.stack else 0

    @property
    def vms(self) -> int:
        return self.cell.vms if self.kind == "episode" else 1

    def job(self, id: int) -> Job:
        sample = self.input.model_copy(update={"id": id}) if self.input else self.row.sample
        return Job(id, self.kind, self.cell.id, self.cell.recipe, sample, self.epoch, self.stack, self.changes)


class Book(Protocol):
    progress: Progress

    def backlog(self, stacks: Mapping[str, Stack]) -> Iterator[Ticket]: ...

    def started(self, ticket: Ticket, node: str) -> None: ...

    def tell(self, ticket: Ticket, event: Event) -> None: ...

    def finished(self, ticket: Ticket, result: JobResult, node: str) -> list[Ticket]:
        """Record the attempt, and return the jobs that can now run."""
