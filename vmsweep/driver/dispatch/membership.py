"""Which nodes a sweep uses: it asks for more while jobs wait, lets idle ones go, and drops those that keep failing."""

import math
import time
from collections import Counter
from collections.abc import Callable

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.messages import Joined, Node, Unfit, WorkerLost
from vmsweep.driver.dispatch.node_health import NodeHealth
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Scheduler
from vmsweep.driver.progress import EventLog, Progress, Watcher
from vmsweep.records.events import Event

IDLE_SECONDS = 10
WAIT_SECONDS = 1800  # for a cluster that has no node to bring one


class Membership:
    def __init__(
        self,
        pool: ActorPool,
        admit: Callable[[Node], None],
        progress: Progress,
        log: EventLog,
        watcher: Watcher,
    ) -> None:
        """`admit` raises `InputError` for a node that will not do."""
        self._pool, self._admit = pool, admit
        self._progress, self._log, self._watcher = progress, log, watcher
        self._health = NodeHealth()
        self._nodes: dict[str, Node] = {}
        self._busy: Counter[str] = Counter()
        self._idle_since: dict[str, float] = {}
        self._scheduled: set[str] = set()
        self._dropped: set[str] = set()
        self._slots = 1  # of the latest node
        self._had_a_node = time.monotonic()

    def join(self, joined: Joined, scheduler: Scheduler[PendingJob]) -> None:
        node = joined.node
        if node.id not in self._pool.nodes:
            return
        try:
            self._admit(node)
        except InputError as error:
            self.refuse(Unfit(node.id, error))
            return
        self._nodes[node.id], self._slots, self._idle_since[node.id] = node, node.slots, time.monotonic()
        self._scheduled.add(node.id)
        self._progress.nodes[node.name] = node.slots
        scheduler.add_node(node.id, node.slots, node.vm_memory_mib, max(2, node.facts.cores), set(joined.holds))
        self._tell_joined(node, joined.worker)

    def gone(self) -> list[str]:
        """The nodes that must get no further job, each once. The pool may know of a loss before its report is read."""
        found = [id for id in self._scheduled if self._pool.nodes.get(id) is not self._nodes[id] or id in self._dropped]
        for id in found:
            self._scheduled.discard(id)
            self._progress.nodes.pop(self._nodes[id].name, None)
        return found

    def take_worker(self, node: str, alone: bool) -> int:
        self._busy[node] += 1
        worker, new = self._pool.take_worker(node, alone)
        if new:
            self._tell_joined(self._nodes[node], worker)
        return worker

    def give_back(self, node: str, worker: int) -> None:
        self._pool.give_back(worker)
        self._busy[node] -= 1
        self._idle_since[node] = time.monotonic()
        if node in self._dropped and not self._busy[node]:
            self._pool.release(node, bar=True)

    def succeeded(self, node: str, job: PendingJob) -> None:
        for other in self._health.succeeded(node, job.key, job.avoid):
            self._drop(other, "jobs that fail there succeed on other nodes")

    def failed(self, node: str, job: PendingJob) -> None:
        self._health.failed(node, job.key)

    def refuse(self, unfit: Unfit) -> None:
        if isinstance(unfit.error, InputError) or self._health.strike(unfit.node):
            self._drop(unfit.node, str(unfit.error).strip())
        else:
            self._pool.release(unfit.node)

    def drain(self, node: str) -> None:
        self._drop(node, "it is about to be taken away")

    def lose_node(self, node: str, cause: str) -> None:
        if node in self._nodes:
            self._watcher.note(f"The node {self._nodes[node].name} was lost: {cause}. Its jobs are queued again.")
            self._tell(node, "lost", cause=cause)

    def lose_worker(self, lost: WorkerLost) -> None:
        self._watcher.note(f"A worker was lost: {lost.cause}")
        self._tell(lost.node, "lost", worker=lost.worker, cause=lost.cause)
        if not lost.had_started and self._health.strike(lost.node):
            self._drop(lost.node, f"its workers do not start: {lost.cause}")

    def resize(self, scheduler: Scheduler[PendingJob]) -> bool:
        """Returns False when no node is to be expected any more."""
        now = time.monotonic()
        idle = [id for id in self._scheduled if not self._busy[id] and now - self._idle_since[id] >= IDLE_SECONDS]
        for id in idle[: len(self._scheduled) - 1]:  # the last one stays
            self._pool.release(id)
            self._tell(id, "released")
        # A node that another sweep holds is worth waiting for, however long that takes.
        has_node = bool(self._scheduled) or self._pool.has_candidates()
        if has_node:
            self._had_a_node = now
        if not self._pool.grows:
            self._pool.want(not self._scheduled)
            return has_node and not (self._dropped and not self._busy.total())
        self._pool.want(math.ceil(scheduler.unserved() / self._slots))
        return bool(self._busy.total()) or now - self._had_a_node < WAIT_SECONDS

    def _drop(self, node: str, cause: str) -> None:
        """What is running there may still finish."""
        self._dropped.add(node)
        self._watcher.note(f"The node {self._name(node)} is dropped: {cause}")
        self._tell(node, "dropped", cause=cause)
        if not self._busy[node]:
            self._pool.release(node, bar=True)

    def _name(self, node: str) -> str:
        return self._nodes[node].name if node in self._nodes else node[:6]

    def _tell_joined(self, node: Node, worker: int) -> None:
        self._tell(node.id, "joined", worker=worker, slots=node.slots, accelerator=node.facts.accelerator)

    def _tell(self, node: str, status: str, worker: int | None = None, **fields: object) -> None:
        self._log.add(Event("node", {"status": status, "node": self._name(node), "worker": worker, **fields}))
