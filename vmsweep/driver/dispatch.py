"""The driver's loop: hand out jobs as slots free up, and take in what comes back."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from vmsweep.driver.pool import Joined, Lost, Node, Pool, Sent
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.scheduler import Scheduler
from vmsweep.driver.tickets import Book, Ticket
from vmsweep.records.events import Event
from vmsweep.records.jobs import Job, JobResult
from vmsweep.records.stack import Stack


class Dispatcher:
    def __init__(self, pool: Pool, book: Book, log: EventLog, watcher: Watcher) -> None:
        self._pool = pool
        self._book = book
        self._log = log
        self._watcher = watcher
        self._scheduler: Scheduler[Ticket] = Scheduler([])
        self._ids = itertools.count(1)
        self._nodes: dict[int, Node] = {}
        # Only a job that is in here can commit, so a result from a worker given up for dead is dropped.
        self._running: dict[int, tuple[int, Ticket]] = {}

    async def relay(self) -> None:
        """Pass on the workers' progress, while the sweep is being set up."""
        while True:
            self._take(await self._pool.inbox.get())

    async def run(self, stacks: Mapping[str, Stack]) -> None:
        self._scheduler = Scheduler(self._book.backlog(stacks))
        for node in self._pool.nodes:
            self._scheduler.add_node(node.id, node.slots, node.vm_memory_mib)
        self._pool.fill()
        while self._running or self._scheduler.has_waiting():
            self._hand_out()
            self._log.flush()
            self._watcher.update(self._book.progress)
            if self._pool.empty:
                self._watcher.note("No worker is left. Run the same command again to finish the sweep.")
                return
            self._take(await self._pool.inbox.get())
        self._watcher.update(self._book.progress)

    def _hand_out(self) -> None:
        batches: dict[int, list[Job]] = defaultdict(list)
        for worker, ticket in self._scheduler.assign():
            job = ticket.job(next(self._ids))
            self._running[job.id] = worker, ticket
            self._book.started(ticket, self._nodes[worker].facts.name)
            batches[worker].append(job)
        for worker, jobs in batches.items():
            self._pool.submit(worker, jobs)

    def _take(self, message: Joined | Lost | Sent) -> None:
        match message:
            case Joined(worker, node):
                self._nodes[worker] = node
                self._scheduler.add_worker(worker, node.id)
                fields = {"status": "joined", "node": node.facts.name, "worker": worker, "slots": node.slots}
                self._log.add(Event("node", fields | {"accelerator": node.facts.accelerator}))
            case Lost(worker, cause):
                self._lose(worker, cause)
            case Sent(_, records):
                for record in records:
                    if record.job is None:
                        assert isinstance(record, Event)
                        self._log.add(record)
                        self._watcher.note(record.fields["text"])
                    elif record.job not in self._running:
                        continue
                    elif isinstance(record, Event):
                        self._book.tell(self._running[record.job][1], record)
                    else:
                        self._finish(record)

    def _lose(self, worker: int, cause: str) -> None:
        self._watcher.note(f"A worker was lost: {cause}")
        for job in [job for job, (owner, _) in self._running.items() if owner == worker]:
            self._finish(JobResult(job, "retry", f"its worker was lost: {cause}"))
        self._scheduler.remove_worker(worker)
        # One that never joined is not replaced, or a node that cannot start workers would be tried for ever.
        if node := self._nodes.pop(worker, None):
            self._log.add(Event("node", {"status": "lost", "node": node.facts.name, "worker": worker, "cause": cause}))
            self._pool.add_actor(node)

    def _finish(self, result: JobResult) -> None:
        worker, ticket = self._running.pop(result.job)
        self._scheduler.release(worker, ticket)
        following = self._book.finished(ticket, result, self._nodes[worker].facts.name)
        for each in reversed(following):
            self._scheduler.put_first(each)
        if result.status != "done":
            what = f"{ticket.cell.title}, sample {ticket.key[1]}, "
            what += "validation" if ticket.kind == "validate" else f"epoch {ticket.epoch}"
            self._watcher.note(f"{'Retrying' if following else 'Error in'} {what}: {(result.cause or '')[:500]}")
