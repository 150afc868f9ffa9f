"""Decide which job runs where, and when. Pure: it knows nothing of Ray, VMs or time."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class Needs(Protocol):
    @property
    def snapshot(self) -> str | None:
        """Jobs that share a snapshot on a node share its loaded memory."""

    @property
    def memory_mib(self) -> int:
        """Of each of the job's VMs. Their snapshot can grow to as much again."""

    @property
    def vms(self) -> int: ...


T = TypeVar("T", bound=Needs)


@dataclass
class _Node:
    slots: int
    free_mib: int
    snapshots: Counter[str | None] = field(default_factory=Counter)

    def cost(self, job: Needs) -> int:
        return job.memory_mib * (job.vms + (not self.snapshots[job.snapshot]))

    def fits(self, job: Needs) -> bool:
        # An idle node takes any job: the sweep has checked that each VM fits a node by itself.
        busy = self.snapshots.total()
        return busy == 0 or (busy < self.slots and self.cost(job) <= self.free_mib)


class Scheduler(Generic[T]):
    def __init__(self, backlog: Iterable[T]) -> None:
        self._backlog = iter(backlog)
        self._next: deque[T] = deque()
        self._nodes: dict[str, _Node] = {}
        self._workers: dict[int, _Node] = {}
        self._load: Counter[int] = Counter()

    def add_node(self, node: str, slots: int, memory_mib: int) -> None:
        self._nodes[node] = _Node(slots, memory_mib)

    def add_worker(self, worker: int, node: str) -> None:
        self._workers[worker] = self._nodes[node]

    def remove_worker(self, worker: int) -> None:
        """Call `release` for each of its jobs first."""
        self._workers.pop(worker, None)

    def put_first(self, job: T) -> None:
        """For retries and grade jobs: finishing an episode comes before starting another."""
        self._next.appendleft(job)

    def assign(self) -> Iterator[tuple[int, T]]:
        """Hand out jobs, in order, for as long as the next one fits somewhere."""
        while self.has_waiting():
            job = self._next[0]
            able = [worker for worker, node in self._workers.items() if node.fits(job)]
            if not able:
                return
            worker = min(able, key=self._load.__getitem__)
            node = self._workers[worker]
            node.free_mib -= node.cost(job)
            node.snapshots[job.snapshot] += 1
            self._load[worker] += 1
            yield worker, self._next.popleft()

    def release(self, worker: int, job: T) -> None:
        node = self._workers[worker]
        self._load[worker] -= 1
        node.snapshots -= Counter([job.snapshot])
        node.free_mib += node.cost(job)

    def has_waiting(self) -> bool:
        if not self._next and (job := next(self._backlog, None)) is not None:
            self._next.append(job)
        return bool(self._next)
