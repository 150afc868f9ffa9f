"""Decide which nodes a sweep uses: ask for more while jobs wait, let idle ones go, and drop those that keep failing."""

import math
import time
from collections import Counter
from collections.abc import Callable

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.admission import Admission
from vmsweep.driver.dispatch.messages import Joined, Node, Unfit, WorkerLost
from vmsweep.driver.dispatch.node_health import NodeHealth
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Scheduler, Start
from vmsweep.driver.progress import EventLog, Progress, Watcher
from vmsweep.records.events import Event
from vmsweep.records.sandbox.node_load import NodeLoad

IDLE_SECONDS = 10  # A node is released after this long with no job.
WAIT_SECONDS = 1800  # A sweep waits this long for a cluster that has no node to start one.


class Membership:
    def __init__(
        self,
        pool: ActorPool,
        admit: Callable[[Node], None],
        progress: Progress,
        log: EventLog,
        watcher: Watcher,
    ) -> None:
        """Begin with no nodes. `admit` is called for each node that joins, and raises `InputError` to refuse it."""
        self._pool = pool
        self._admit = admit
        self._progress = progress
        self._log = log
        self._watcher = watcher
        self._health = NodeHealth()
        self._nodes: dict[str, Node] = {}
        """This has every node that has joined, even if it has gone since."""
        self._busy: Counter[str] = Counter()
        """This counts the running jobs of each node."""
        self._idle_since: dict[str, float] = {}
        self._scheduled: set[str] = set()
        """The scheduler may give jobs to these nodes."""
        self._noted_full: set[tuple[str, str]] = set()
        self._dropped: set[str] = set()
        self._admissions: dict[str, Admission] = {}
        self._slots_per_node = 1
        """A further node is expected to take as many jobs as the latest one to report."""
        self._last_had_node = time.monotonic()

    def join(self, joined: Joined, scheduler: Scheduler[PendingJob]) -> None:
        """Give a new node to the scheduler, unless it is refused or has already gone."""
        node = joined.node
        if node.id not in self._pool.nodes:
            return
        try:
            self._admit(node)
        except InputError as error:
            self.refuse(Unfit(node.id, error))
            return
        self._nodes[node.id] = node
        self._admissions[node.id] = Admission(node.slots, node.most_slots, node.facts.cores, node.vm_memory_mib)
        self._slots_per_node = self._admissions[node.id].expected_slots
        self._idle_since[node.id] = time.monotonic()
        self._scheduled.add(node.id)
        self._progress.nodes[node.name] = node.slots
        scheduler.add_node(
            node.id,
            slots=node.slots,
            memory_mib=node.vm_memory_mib,
            max_alone=max(2, node.facts.cores),
            holds=set(joined.holds),
        )
        self._log_joined(node, joined.worker)

    def take_departed(self) -> list[str]:
        """Return the nodes that must get no further job. Each is returned only once.

        This looks at the pool itself, which may know of a loss whose message is still in the inbox.
        """
        found = [id for id in self._scheduled if self._pool.nodes.get(id) is not self._nodes[id] or id in self._dropped]
        for id in found:
            self._scheduled.discard(id)
            self._progress.nodes.pop(self._nodes[id].name, None)
        return found

    def take_report(self, worker: int, load: NodeLoad, scheduler: Scheduler[PendingJob]) -> None:
        """Tell the scheduler how much room a worker's node has now."""
        node = self._pool.node_of(worker)
        if node in self._scheduled:
            admission = self._admissions[node]
            room = admission.take_report(load, time.monotonic())
            scheduler.set_room(node, admission.slots, room)
            self._slots_per_node = admission.expected_slots
            self._progress.nodes[self._nodes[node].name] = max(admission.slots, self._busy[node])
            for level in (load.memory, load.disk):
                if level.above("admit") < 0 and (node, level.resource) not in self._noted_full:
                    self._noted_full.add((node, level.resource))
                    self._watcher.note(
                        f"The node {self._name(node)} has only {level.free_mib / 1024:.1f} GiB of {level.resource} "
                        "free. While that is so, it takes a job only when it has no other."
                    )

    def take_worker(self, job: int, start: Start[PendingJob]) -> int:
        """Count one more job on its node, and return the id of the worker that is to run it."""
        node, alone = start.node, start.job.alone
        self._busy[node] += 1
        self._admissions[node].started(job, start.cost, bool(start.job.moved_for), needs_vm=bool(start.job.stack))
        worker, new = self._pool.take_worker(node, alone)
        if new:
            self._log_joined(self._nodes[node], worker)
        return worker

    def return_worker(self, job: int, node: str, worker: int) -> None:
        """Undo `take_worker` for a job that has ended. A dropped node is released with its last job."""
        self._pool.return_worker(worker)
        self._busy[node] -= 1
        self._admissions[node].ended(job)
        self._idle_since[node] = time.monotonic()
        if node in self._dropped and not self._busy[node]:
            self._pool.release(node, exclude=True)

    def succeeded(self, node: str, job: PendingJob) -> None:
        for other in self._health.succeeded(node, job.key, job.avoid):
            self._drop(other, "jobs that fail there succeed on other nodes")

    def failed(self, node: str, job: PendingJob) -> None:
        self._health.failed(node, job.key)

    def refuse(self, unfit: Unfit) -> None:
        """Drop a node that cannot run the sweep. If the fault may be a passing one, let the node join again."""
        if isinstance(unfit.error, InputError) or self._health.strike(unfit.node):
            self._drop(unfit.node, str(unfit.error).strip())
        else:
            self._pool.release(unfit.node)

    def drain(self, node: str) -> None:
        """Give no further job to a node that will soon be taken away."""
        self._drop(node, "it is about to be taken away")

    def lose_node(self, node: str, cause: str) -> None:
        if node in self._nodes:
            self._watcher.note(f"The node {self._nodes[node].name} was lost: {cause}. Its jobs are queued again.")
            self._log_status(node, "lost", cause=cause)

    def lose_worker(self, lost: WorkerLost) -> None:
        self._watcher.note(f"A worker was lost: {lost.cause}")
        self._log_status(lost.node, "lost", worker=lost.worker, cause=lost.cause)
        if not lost.had_started and self._health.strike(lost.node):
            self._drop(lost.node, f"its workers do not start: {lost.cause}")

    def resize(self, scheduler: Scheduler[PendingJob]) -> bool:
        """Release idle nodes, and ask for as many as the waiting jobs need. Return False if no node can be expected."""
        now = time.monotonic()
        idle = [id for id in self._scheduled if not self._busy[id] and now - self._idle_since[id] >= IDLE_SECONDS]
        for id in idle[: len(self._scheduled) - 1]:  # The sweep always keeps one node.
            self._pool.release(id)
            self._log_status(id, "released")
        # A node that another sweep holds is worth waiting for, however long that takes.
        has_node = bool(self._scheduled) or self._pool.has_candidates()
        if has_node:
            self._last_had_node = now
        if not self._pool.grows:
            self._pool.want(0 if self._scheduled else 1)
            is_dropped_and_idle = bool(self._dropped) and not self._busy.total()
            return has_node and not is_dropped_and_idle
        # A node takes a while to fill up, and the jobs that it is yet to take need no further node.
        growing = (id for id in self._scheduled if self._nodes[id].most_slots > self._nodes[id].slots)
        to_be_taken = sum(max(0, self._admissions[id].expected_slots - self._busy[id]) for id in growing)
        self._pool.want(math.ceil((scheduler.unserved() - to_be_taken) / self._slots_per_node))
        return bool(self._busy.total()) or now - self._last_had_node < WAIT_SECONDS

    def _drop(self, node: str, cause: str) -> None:
        """Stop using a node for the rest of the run. The jobs that are running there may still finish."""
        self._dropped.add(node)
        self._watcher.note(f"The node {self._name(node)} is dropped: {cause}")
        self._log_status(node, "dropped", cause=cause)
        if not self._busy[node]:
            self._pool.release(node, exclude=True)

    def _name(self, node: str) -> str:
        return self._nodes[node].name if node in self._nodes else node[:6]

    def _log_joined(self, node: Node, worker: int) -> None:
        self._log_status(node.id, "joined", worker=worker, slots=node.slots, accelerator=node.facts.accelerator)

    def _log_status(self, node: str, status: str, worker: int | None = None, **fields: object) -> None:
        self._log.add(Event("node", {"status": status, "node": self._name(node), "worker": worker, **fields}))
