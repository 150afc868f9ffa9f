"""What each episode still needs, and the recording of each attempt. It knows nothing of Ray."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from vmsweep.contracts.grader import OUTCOME
from vmsweep.driver import driver_log
from vmsweep.driver.board.cohorts import Cohorts, Waves
from vmsweep.driver.board.service import Boards
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.jobs import source
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.row_checks import RowChecker, Settled
from vmsweep.driver.jobs.scheduler import Group, Turn
from vmsweep.driver.jobs.source import Peers, PendingJob
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.progress import CellProgress, EventLog, Progress, RunningJob
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records import events
from vmsweep.records.events import Event
from vmsweep.records.jobs import AttemptStatus, JobResult
from vmsweep.records.sandbox.stack import Stack


class EpisodeJobs:
    def __init__(
        self,
        cells: list[Cell],
        store: AttemptStore,
        log: EventLog,
        findings: RowFindings,
        gate: RowChecker | None,
        budget: Budget | None = None,
        note: Callable[[str], None] = lambda text: None,
        boards: Boards | None = None,
    ) -> None:
        """With no gate, rows are not validated."""
        self._store, self._log, self._findings, self._gate = store, log, findings, gate
        self._note, self._boards = note, boards
        self._stopped_all: set[str] = set()  # the reasons for which every cell has been stopped
        self._waves = Waves(boards.cohorts if boards else Cohorts([]))
        self.budget = budget or Budget()
        self.progress = Progress(
            {cell.id: CellProgress(cell.recipe.model, cell.label, len(cell.rows) * cell.epochs) for cell in cells}
        )
        self._open: list[tuple[Peers, int]] = []  # with how many of their episodes are
        for peers in source.aligned(cells):
            valid, left = [], 0
            for cell, row in peers:
                if not (invalid := findings.reason(cell, row)):
                    valid.append((cell, row))
                for epoch in range(1, cell.epochs + 1):
                    attempts = store.attempts(key := (cell.id, str(row.sample.id), epoch))
                    for attempt in attempts:
                        self._count(attempt)
                    if not invalid and not any(attempt.status == "done" for attempt in attempts):
                        self._waves.expect(key)
                    complete = bool(invalid) or self._scored(cell, row, epoch)
                    self.progress.cells[cell.id].done += complete
                    left += not complete
            self._open.append((valid, left))

    def _scored(self, cell: Cell, row: Row, epoch: int) -> bool:
        return any(a.final and a.status == "done" for a in self._store.attempts((cell.id, str(row.sample.id), epoch)))

    def backlog(self, stacks: Mapping[str, Stack]) -> list[Group[PendingJob]]:
        """A job for each episode that is missing or in error."""

        def jobs(peers: Peers) -> Iterator[PendingJob]:
            """An epoch of every cell in turn, so that a sweep stopped early is still a paired comparison."""
            for epoch in range(1, max(cell.epochs for cell, _ in peers) + 1):
                for cell, row in peers:
                    if epoch <= cell.epochs and not self._scored(cell, row, epoch):
                        ticket = PendingJob(cell, row, epoch, stacks.get(row.stack or ""))
                        if self.turn(ticket) != "never" or self._store.attempts(ticket.key):
                            yield from self._enter(ticket)
                            yield from self._next_waves()

        return source.groups(self._open, stacks, jobs)

    def _enter(self, ticket: PendingJob) -> Iterator[PendingJob]:
        if not self._waves.holds(ticket):
            yield from self._admit(self._gate.enter(ticket) if self._gate else [Settled(ticket)], "")

    def _next_waves(self) -> Iterator[PendingJob]:
        while self._waves.released:
            yield from self._enter(self._waves.released.popleft())

    def turn(self, ticket: PendingJob) -> Turn:
        if ticket.kind == "grade":
            return "now"  # it costs no tokens, and completes an episode that has been paid for
        if reason := self.budget.refusal(ticket.cell.id):
            self.stop(reason)
        if ticket.kind == "validate":  # other cells may be waiting for it too
            return "never" if all(cell.stopped for cell in self.progress.cells.values()) else "now"
        if self.progress.cells[ticket.cell.id].stopped:
            return "never"
        return self.budget.turn(ticket.cell.id, ticket.cell.recipe.model)

    def stop(self, reason: str, model: str | None = None, cell: str | None = None) -> None:
        if cell is None and model is None:
            if reason in self._stopped_all:
                return
            self._stopped_all.add(reason)
        for id, counts in self.progress.cells.items():
            if cell in (None, id) and model in (None, counts.model):
                counts.stopped = counts.stopped or reason
        if reason not in self.progress.stopped:
            self.progress.stopped.append(reason)
            self._note(reason)
            self._log.add(Event("sweep", {"status": "stopping", "cause": reason}))

    def explain_waiting(self) -> None:
        """At the end of a run."""
        for cell in self._waves.waiting_cells if self.progress.stopped else ():
            if not self.progress.cells[cell].stopped:
                self.stop("A wave waits for the one before, of which a cell was stopped.", cell=cell)

    def _admit(self, passing: Iterable[PendingJob | Settled], node: str) -> Iterator[PendingJob]:
        for each in passing:
            if isinstance(each, PendingJob):
                yield each
            elif each.error:
                self._record(replace(each.ticket, kind="validate"), JobResult(0, "error", each.error), node, "error")
            elif self._findings.reason(each.ticket.cell, each.ticket.row):
                self.tell(each.ticket, Event("metric", {"name": OUTCOME, "value": "invalid"}))
                self.progress.cells[each.ticket.cell.id].done += 1
                self._waves.end(each.ticket.key)
            elif any(attempt.status == "done" for attempt in self._store.attempts(each.ticket.key)):
                yield from self._go_on_grading(each.ticket, node)  # a stored trajectory is never run again
            else:
                yield each.ticket

    def started(self, ticket: PendingJob, node: str) -> None:
        self.progress.cells[ticket.cell.id].running += 1
        if ticket.kind == "episode":
            self.budget.start(ticket.key, ticket.cell.recipe.model, ticket.cell.task.message_limit)
        number = len(self._store.attempts(ticket.key)) + 1
        assert ticket.row.sample.id is not None
        place = ticket.cell.id, ticket.row.sample.id, ticket.epoch
        self.progress.running[ticket.key] = RunningJob(*place, number, ticket.kind, node, events.now(), self._log.size)
        self.tell(ticket, Event(ticket.kind, {"status": "started", "node": node}))
        if self._boards and ticket.kind == "episode":
            self._boards.join(ticket, number)

    def tell(self, ticket: PendingJob, event: Event) -> None:
        if event.type == "activity":
            self.progress.running[ticket.key].set_activity(**event.fields)
            return
        if event.type == "llm.call":
            event.fields["cost"] = self.budget.price(event.fields)
            if event.fields["cost"] is None and self.budget.dollars is not None:
                self.stop(f"The cost budget cannot be kept: --model-cost-config has no {event.fields['model']}.")
            tokens, dollars = self.progress.running[ticket.key].add_call(event.fields)
            self.budget.add_call(ticket.key, tokens, dollars)
            self.progress.cells[ticket.cell.id].tokens += tokens
        number = len(self._store.attempts(ticket.key)) + 1
        self._log.add(event, cell=ticket.cell.id, sample=ticket.row.sample.id, epoch=ticket.epoch, attempt=number)

    def put_off(self, ticket: PendingJob, cause: str, node: str) -> None:
        self.tell(ticket, Event(ticket.kind, {"status": "waiting", "cause": cause, "node": node}))
        del self.progress.running[ticket.key]
        self.progress.cells[ticket.cell.id].running -= 1
        self.budget.add_attempt(ticket.key, 0, 0, whole=False)  # this frees what was reserved for it
        if self._boards:
            self._boards.leave(ticket.key, done=False)

    def finished(self, ticket: PendingJob, result: JobResult, node: str) -> list[PendingJob]:
        seen, counts = self.progress.running[ticket.key], self.progress.cells[ticket.cell.id]
        if result.sample is None:  # the calls that it told of are all that is known
            result.tokens_input, result.tokens_output = seen.tokens_input, seen.tokens_output
        following = self._conclude(ticket, result, node, seen.cost)
        del self.progress.running[ticket.key]
        counts.running -= 1
        counts.tokens -= seen.tokens_input + seen.tokens_output
        return [*following, *self._next_waves()]

    def _conclude(self, ticket: PendingJob, result: JobResult, node: str, cost: float | None) -> list[PendingJob]:
        if self._gate and ticket.kind == "validate":
            status = "done" if result.status == "done" else "retry"
            self.tell(ticket, Event("validate", {"status": status, "cause": result.cause, "node": node}))
            return list(self._admit(self._gate.finished(ticket, result), node))

        if result.status == "done" and ticket.cell.grader and result.sample:
            if ticket.kind == "episode":
                # The trajectory has been paid for, so it is stored before any code of the grader's can fail.
                self._record(ticket, result, node, "done", False, cost)
                return self._go_on_grading(ticket, node)
            return self._go_on_grading(ticket, node, result)

        following = None
        if result.status == "done" and result.cause:
            result.scores = {}  # a broken sandbox's scores do not stand
        # Grading costs no tokens, so any failure of it is worth another attempt.
        elif result.status != "done" and (result.status == "retry" or ticket.kind == "grade") and not result.void:
            following = ticket.again(result)
        goes_on = following is not None or result.void
        ending: AttemptStatus = "done" if result.status == "done" else "retry" if goes_on else "error"
        self._record(ticket, result, node, ending, not goes_on, cost)
        return [following] if following else []

    def _go_on_grading(self, ticket: PendingJob, node: str, graded: JobResult | None = None) -> list[PendingJob]:
        """Return a stored episode's next grade job or, if it needs none, record that its evidence is complete.

        `graded` is the result of the grade job that has just ended, which is recorded here.
        """
        grader, result = ticket.cell.grader, graded or JobResult(0, "done")
        assert grader
        ticket = PendingJob(ticket.cell, ticket.row, ticket.epoch, ticket.stack, "grade")
        try:
            episode, *grades = self._store.evidence(ticket.key)
            grades += [inspect_private.unpack(result.sample)] if result.sample else []
            job = grader.next_grade(episode, grades)
            verdict = {} if job else grader.verdict(episode, grades)
        except Exception as error:
            driver_log.error(f"The grader failed for {ticket.cell.title}, sample {ticket.key[1]}.", error)
            cause = f"the grader raised {loading.describe(error)}"
            self._record(ticket, replace(result, status="error", cause=cause), node, "error")
            self._note(f"Error in {ticket.cell.title}, sample {ticket.key[1]}, epoch {ticket.epoch}: {cause[:500]}")
            return []
        result.scores = {name: score.value for name, score in verdict.items()}
        if graded or not job:
            self._record(ticket, result, node, "done", final=not job)
        return [replace(ticket, input=job, changes=self._store.changes(ticket.key))] if job else []

    def _record(
        self,
        ticket: PendingJob,
        result: JobResult,
        node: str,
        status: AttemptStatus,
        final: bool = True,
        cost: float | None = None,
    ) -> None:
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
            cost=cost,
        )
        self._store.add(attempt, result.sample, *([result.changes, result.files] if status == "done" else []))
        if self._boards:
            self._boards.leave(ticket.key, status == "done")
        if final or status == "done":
            self._waves.end(ticket.key)
        scores = result.scores if status == "done" and final else {}
        if status == "error" and ticket.cell.grader:
            scores = {OUTCOME: "error"}
        told = [Event(ticket.kind, {"status": status, "cause": result.cause, "node": node})]
        if ticket.kind == "grade" and status == "done" and result.sample is None:
            told = []  # the episode needed no grade job, so none has ended
        for event in told + [Event("metric", {"name": name, "value": value}) for name, value in scores.items()]:
            place = {"sample": ticket.row.sample.id, "epoch": ticket.epoch, "attempt": attempt.number}
            self._log.add(event, cell=ticket.cell.id, **place)

        self._count(attempt)
        if final:
            counts = self.progress.cells[ticket.cell.id]
            counts.done += status == "done"
            counts.failed += status == "error"
            self.progress.finished_here += 1

    def _count(self, attempt: Attempt) -> None:
        counts, tokens = self.progress.cells[attempt.cell], attempt.tokens_input + attempt.tokens_output
        cost = attempt.cost
        if cost is None and self.budget.prices:  # from a run that had none
            usage = {"tokens_input": attempt.tokens_input, "tokens_output": attempt.tokens_output}
            cost = self.budget.price({"model": counts.model, **usage})
        counts.tokens += tokens
        counts.retries += attempt.status == "retry"
        if cost is not None:
            counts.cost = (counts.cost or 0) + cost
        self.budget.add_attempt(attempt.key, tokens, cost or 0, attempt.kind == "episode" and attempt.status == "done")
