"""What each episode still needs, and the recording of each attempt. It knows nothing of Ray."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample

from vmsweep.driver.plan import Cell, Row
from vmsweep.driver.progress import CellProgress, EventLog, Progress
from vmsweep.driver.store import Attempt, EpisodeKey, Store
from vmsweep.records import events
from vmsweep.records.events import Event
from vmsweep.records.grading import OUTCOME
from vmsweep.records.jobs import Job, JobKind, JobResult
from vmsweep.records.stack import Stack
from vmsweep.workers import inspect_private

MAX_ATTEMPTS = 3  # of one job, in one run of the sweep


@dataclass(frozen=True)
class Ticket:
    """A job that is yet to be given an id and a worker."""

    cell: Cell
    row: Row
    epoch: int
    stack: Stack | None
    grading: Sample | None = None
    failures: int = 0

    @property
    def key(self) -> EpisodeKey:
        return self.cell.id, str(self.row.sample.id), self.epoch

    @property
    def kind(self) -> JobKind:
        return "grade" if self.grading else "episode"

    @property
    def snapshot(self) -> str | None:
        return self.row.stack

    @property
    def memory_mib(self) -> int:
        return self.stack.size.memory_mib if self.stack else 0

    def job(self, id: int) -> Job:
        sample = self.grading.model_copy(update={"id": id}) if self.grading else self.row.sample
        return Job(id, self.kind, self.cell.id, self.cell.recipe, sample, self.epoch, self.stack)


class Ledger:
    def __init__(self, cells: list[Cell], store: Store, log: EventLog) -> None:
        self._cells = cells
        self._store = store
        self._log = log
        self.progress = Progress(
            {cell.id: CellProgress(cell.recipe.model, cell.label, len(cell.rows) * cell.epochs) for cell in cells}
        )
        for ticket in self._episodes({}):
            counts = self.progress.cells[ticket.cell.id]
            counts.done += self._complete(ticket)
            counts.tokens += sum(a.tokens_input + a.tokens_output for a in self._store.attempts(ticket.key))

    def _episodes(self, stacks: Mapping[str, Stack]) -> Iterator[Ticket]:
        """Row by row across the cells, so that a sweep stopped early is still a paired comparison."""
        for index in range(max(len(cell.rows) for cell in self._cells)):
            for epoch in range(1, max(cell.epochs for cell in self._cells) + 1):
                for cell in self._cells:
                    if index < len(cell.rows) and epoch <= cell.epochs:
                        yield Ticket(cell, cell.rows[index], epoch, stacks.get(cell.rows[index].stack or ""))

    def _complete(self, ticket: Ticket) -> bool:
        return bool(ticket.row.invalid) or any(a.final and a.status == "done" for a in self._store.attempts(ticket.key))

    def backlog(self, stacks: Mapping[str, Stack]) -> Iterator[Ticket]:
        """A job for each episode that is missing or in error. A stored trajectory is graded, never run again."""
        for ticket in self._episodes(stacks):
            if not self._complete(ticket):
                evidence = self._store.evidence(ticket.key)
                yield replace(ticket, grading=_next_grade(ticket.cell, evidence)) if evidence else ticket

    def started(self, ticket: Ticket, node: str) -> None:
        self.progress.cells[ticket.cell.id].running += 1
        self.tell(ticket, Event(ticket.kind, {"status": "started", "node": node}))

    def tell(self, ticket: Ticket, event: Event) -> None:
        number = len(self._store.attempts(ticket.key)) + 1
        self._log.add(event, cell=ticket.cell.id, sample=ticket.row.sample.id, epoch=ticket.epoch, attempt=number)

    def finished(self, ticket: Ticket, result: JobResult, node: str) -> Ticket | None:
        """Store the attempt, and return the episode's next job if it has one."""
        following = None
        scores = result.scores
        grader = ticket.cell.grader
        if result.status == "done":
            if grader and result.sample:
                evidence = [*self._store.evidence(ticket.key), inspect_private.unpack(result.sample)]
                if grading := _next_grade(ticket.cell, evidence):
                    following = replace(ticket, grading=grading, failures=0)
                else:
                    scores = {name: score.value for name, score in grader.verdict(evidence[0], evidence[1:]).items()}
            elif result.cause:
                scores = {}  # a broken sandbox's scores do not stand
        # Grading costs no tokens, so any failure of it is worth another attempt.
        elif (result.status == "retry" or ticket.grading) and ticket.failures + 1 < MAX_ATTEMPTS:
            following = replace(ticket, failures=ticket.failures + 1)

        status = result.status if result.status == "done" else "retry" if following else "error"
        self.tell(ticket, Event(ticket.kind, {"status": status, "cause": result.cause, "node": node}))
        if status == "done" and not following:
            for name, value in scores.items():
                self.tell(ticket, Event("metric", {"name": name, "value": value}))
        elif status == "error" and grader:
            self.tell(ticket, Event("metric", {"name": OUTCOME, "value": "error"}))
        attempt = Attempt(
            *ticket.key,
            number=len(self._store.attempts(ticket.key)) + 1,
            kind=ticket.kind,
            status=status,
            cause=result.cause,
            final=following is None,
            has_sample=result.sample is not None,
            node=node,
            time=events.now(),
            tokens_input=result.tokens_input,
            tokens_output=result.tokens_output,
        )
        self._store.add(attempt, result.sample)

        counts = self.progress.cells[ticket.cell.id]
        counts.running -= 1
        counts.tokens += result.tokens_input + result.tokens_output
        if not following:
            counts.done += status == "done"
            counts.failed += status == "error"
            self.progress.finished_here += 1
        return following


def _next_grade(cell: Cell, evidence: list[EvalSample]) -> Sample | None:
    return cell.grader.next_grade(evidence[0], evidence[1:]) if cell.grader else None
