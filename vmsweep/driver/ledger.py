"""What each episode still needs, and the recording of each attempt. It knows nothing of Ray."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from inspect_ai.log import EvalSample

from vmsweep.driver.findings import Findings
from vmsweep.driver.gate import Gate, Settled
from vmsweep.driver.plan import Cell
from vmsweep.driver.progress import CellProgress, EventLog, Progress
from vmsweep.driver.store import Attempt, EpisodeKey, Store
from vmsweep.driver.tickets import MAX_ATTEMPTS, Ticket
from vmsweep.records import events
from vmsweep.records.events import Event
from vmsweep.records.grading import OUTCOME
from vmsweep.records.jobs import AttemptStatus, JobResult
from vmsweep.records.stack import Stack
from vmsweep.workers import inspect_private


class Ledger:
    def __init__(self, cells: list[Cell], store: Store, log: EventLog, findings: Findings, gate: Gate | None) -> None:
        """With no gate, rows are not validated."""
        self._cells = cells
        self._store = store
        self._log = log
        self._findings = findings
        self._gate = gate
        self._counted: set[EpisodeKey] = set()  # complete before this run
        self.progress = Progress(
            {cell.id: CellProgress(cell.recipe.model, cell.label, len(cell.rows) * cell.epochs) for cell in cells}
        )
        for ticket in self._episodes({}):
            counts = self.progress.cells[ticket.cell.id]
            if self._complete(ticket):
                counts.done += 1
                self._counted.add(ticket.key)
            counts.tokens += sum(a.tokens_input + a.tokens_output for a in self._store.attempts(ticket.key))

    def _episodes(self, stacks: Mapping[str, Stack]) -> Iterator[Ticket]:
        """Row by row across the cells, so that a sweep stopped early is still a paired comparison."""
        for index in range(max(len(cell.rows) for cell in self._cells)):
            for epoch in range(1, max(cell.epochs for cell in self._cells) + 1):
                for cell in self._cells:
                    if index < len(cell.rows) and epoch <= cell.epochs:
                        yield Ticket(cell, cell.rows[index], epoch, stacks.get(cell.rows[index].stack or ""))

    def _complete(self, ticket: Ticket) -> bool:
        done = any(a.final and a.status == "done" for a in self._store.attempts(ticket.key))
        return done or bool(self._findings.reason(ticket.cell, ticket.row))

    def backlog(self, stacks: Mapping[str, Stack]) -> Iterator[Ticket]:
        """A job for each episode that is missing or in error."""
        for ticket in self._episodes(stacks):
            if ticket.key not in self._counted:
                yield from self._admit(self._gate.enter(ticket) if self._gate else [Settled(ticket)], "")

    def _admit(self, passing: Iterable[Ticket | Settled], node: str) -> Iterator[Ticket]:
        for each in passing:
            if isinstance(each, Ticket):
                yield each
            elif each.error:
                self._record(replace(each.ticket, kind="validate"), JobResult(0, "error", each.error), node, "error")
            elif self._findings.reason(each.ticket.cell, each.ticket.row):
                self.tell(each.ticket, Event("metric", {"name": OUTCOME, "value": "invalid"}))
                self.progress.cells[each.ticket.cell.id].done += 1
            elif evidence := self._store.evidence(each.ticket.key):
                # A stored trajectory is graded, never run again.
                if grading := self._grading(each.ticket, evidence, self._store.changes(each.ticket.key)):
                    yield grading
            else:
                yield each.ticket

    def started(self, ticket: Ticket, node: str) -> None:
        self.progress.cells[ticket.cell.id].running += 1
        self.tell(ticket, Event(ticket.kind, {"status": "started", "node": node}))

    def tell(self, ticket: Ticket, event: Event) -> None:
        number = len(self._store.attempts(ticket.key)) + 1
        self._log.add(event, cell=ticket.cell.id, sample=ticket.row.sample.id, epoch=ticket.epoch, attempt=number)

    def finished(self, ticket: Ticket, result: JobResult, node: str) -> list[Ticket]:
        self.progress.cells[ticket.cell.id].running -= 1
        if self._gate and ticket.kind == "validate":
            status = "done" if result.status == "done" else "retry"
            self.tell(ticket, Event("validate", {"status": status, "cause": result.cause, "node": node}))
            return list(self._admit(self._gate.finished(ticket, result), node))

        following, grader = None, ticket.cell.grader
        if result.status == "done":
            if grader and result.sample:
                evidence = [*self._store.evidence(ticket.key), inspect_private.unpack(result.sample)]
                following = self._grading(ticket, evidence, ticket.changes or result.changes)
                verdict = {} if following else grader.verdict(evidence[0], evidence[1:])
                result.scores = {name: score.value for name, score in verdict.items()}
            elif result.cause:
                result.scores = {}  # a broken sandbox's scores do not stand
        # Grading costs no tokens, so any failure of it is worth another attempt.
        elif (result.status == "retry" or ticket.kind == "grade") and ticket.failures + 1 < MAX_ATTEMPTS:
            following = replace(ticket, failures=ticket.failures + 1)
        ending: AttemptStatus = "done" if result.status == "done" else "retry" if following else "error"
        self._record(ticket, result, node, ending, final=following is None)
        return [following] if following else []

    def _grading(self, ticket: Ticket, evidence: list[EvalSample], changes: bytes | None) -> Ticket | None:
        job = ticket.cell.grader and ticket.cell.grader.next_grade(evidence[0], evidence[1:])
        return replace(ticket, kind="grade", input=job, changes=changes, failures=0) if job else None

    def _record(self, ticket: Ticket, result: JobResult, node: str, status: AttemptStatus, final: bool = True) -> None:
        self.tell(ticket, Event(ticket.kind, {"status": status, "cause": result.cause, "node": node}))
        if status == "done" and final:
            for name, value in result.scores.items():
                self.tell(ticket, Event("metric", {"name": name, "value": value}))
        elif status == "error" and ticket.cell.grader:
            self.tell(ticket, Event("metric", {"name": OUTCOME, "value": "error"}))
        attempt = Attempt(
            *ticket.key,
            number=len(self._store.attempts(ticket.key)) + 1,
            kind=ticket.kind,
            status=status,
            cause=result.cause,
            final=final,
            has_sample=result.sample is not None,
            node=node,
            time=events.now(),
            tokens_input=result.tokens_input,
            tokens_output=result.tokens_output,
        )
        self._store.add(attempt, result.sample, result.changes if status == "done" else None)

        counts = self.progress.cells[ticket.cell.id]
        counts.tokens += result.tokens_input + result.tokens_output
        if final:
            counts.done += status == "done"
            counts.failed += status == "error"
            self.progress.finished_here += 1
