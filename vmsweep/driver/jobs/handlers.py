"""Say, for each kind of job in a run, when it may start, how its result is recorded, and which job follows it.

An episode of a graded task passes through all three handlers: its row is checked, then the agent runs, and then one or
more grade jobs test what the agent submitted. An episode of any other task needs only the second.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from vmsweep.driver import driver_log
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.recorder import Recorder
from vmsweep.driver.jobs.row_checks import RowChecker, Settled
from vmsweep.driver.jobs.scheduler import Turn
from vmsweep.driver.progress import Progress
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.events import Event
from vmsweep.records.jobs import AttemptStatus, CheckPayload, GradePayload, JobResult


class ResultHandler(Protocol):
    def turn(self, job: PendingJob) -> Turn:
        """Tell whether the job may start. This must change nothing."""

    def finished(self, job: PendingJob, result: JobResult, node: str, cost: float | None) -> list[PendingJob]:
        """Record the job's result, and return the jobs that can run now."""


def _record_failure(
    recorder: Recorder, job: PendingJob, result: JobResult, node: str, cost: float | None, may_retry: bool
) -> list[PendingJob]:
    """Record a failed attempt, and return the next one if there is to be one in this run."""
    retry = job.retry_after(result) if may_retry and not result.void else None
    goes_on = retry is not None or result.void
    status: AttemptStatus = "retry" if goes_on else "error"
    recorder.record(job, job.payload.kind, result, node, status=status, final=not goes_on, cost=cost)
    return [retry] if retry else []


class GradeHandler:
    def __init__(self, recorder: Recorder, note: Callable[[str], None]) -> None:
        self._recorder = recorder
        self._note = note

    def turn(self, job: PendingJob) -> Turn:
        return "now"  # Grading costs no tokens, and completes an episode that has been paid for.

    def finished(self, job: PendingJob, result: JobResult, node: str, cost: float | None) -> list[PendingJob]:
        if result.status == "done":
            return self.continue_grading(job, node, result)
        return _record_failure(self._recorder, job, result, node, cost, may_retry=True)

    def continue_grading(self, job: PendingJob, node: str, graded: JobResult | None = None) -> list[PendingJob]:
        """Return a stored episode's next grade job or, if it needs none, record that its evidence is complete.

        `graded` is the result of the grade job that has just ended, which is recorded here. The verdict is computed
        here only for the live events. The log's verdict is derived again from the store, by the same pure function.
        """
        grader = job.cell.grader
        store = self._recorder.store
        result = graded or JobResult(0, "done")
        assert grader
        try:
            episode, *grades = store.evidence(job.key)
            if result.sample:
                grades.append(inspect_private.unpack(result.sample))
            next_input = grader.next_grade(episode, grades)
            verdict = {} if next_input else grader.verdict(episode, grades)
        except Exception as error:
            driver_log.error(f"The grader failed for {job.title}.", error)
            cause = f"the grader raised {loading.describe(error)}"
            self._recorder.record(job, GradePayload.kind, replace(result, cause=cause), node, status="error")
            self._note(f"Error in {job.title}, epoch {job.epoch}: {cause[:500]}")
            return []
        result.scores = {name: score.value for name, score in verdict.items()}
        if graded or not next_input:
            self._recorder.record(job, GradePayload.kind, result, node, status="done", final=not next_input)
        if not next_input:
            return []
        payload = GradePayload(next_input, store.changes(job.key))
        return [PendingJob(job.cell, job.row, job.epoch, job.stack, payload)]


class EpisodeHandler:
    def __init__(self, recorder: Recorder, progress: Progress, budget: Budget, grading: GradeHandler) -> None:
        self._recorder = recorder
        self._progress = progress
        self._budget = budget
        self._grading = grading

    def turn(self, job: PendingJob) -> Turn:
        if self._progress.cells[job.cell.id].stopped:
            return "never"
        return self._budget.turn(job.cell.id, job.cell.spec.model)

    def finished(self, job: PendingJob, result: JobResult, node: str, cost: float | None) -> list[PendingJob]:
        if result.status != "done":
            return _record_failure(self._recorder, job, result, node, cost, may_retry=result.status == "retry")
        if job.cell.grader and result.sample:
            # The trajectory has been paid for, so it is stored before any code of the grader's can fail.
            self._recorder.record(job, job.payload.kind, result, node, status="done", final=False, cost=cost)
            return self._grading.continue_grading(job, node)
        if result.cause:
            result.scores = {}  # The agent broke its sandbox, so the scores do not stand as they are.
        self._recorder.record(job, job.payload.kind, result, node, status="done", cost=cost)
        return []


class CheckHandler:
    """This handler holds each episode back until its row is known to be valid. With no `checker`, none waits."""

    def __init__(
        self,
        recorder: Recorder,
        progress: Progress,
        budget: Budget,
        grading: GradeHandler,
        findings: RowFindings,
        checker: RowChecker | None,
    ) -> None:
        self._recorder = recorder
        self._progress = progress
        self._budget = budget
        self._grading = grading
        self._findings = findings
        self._checker = checker

    def turn(self, job: PendingJob) -> Turn:
        """Let a check run even if its own cell has stopped, since other cells may be waiting for the same check."""
        all_stopped = all(cell.stopped for cell in self._progress.cells.values())
        return "never" if all_stopped or self._budget.refusal(job.cell.id) else "now"

    def admit(self, episode: PendingJob) -> Iterator[PendingJob]:
        """Yield the job that an episode needs next: a check of its row, the episode itself, or its grading."""
        return self._resolve(self._checker.enter(episode) if self._checker else [Settled(episode)], node="")

    def finished(self, job: PendingJob, result: JobResult, node: str, cost: float | None) -> list[PendingJob]:
        assert self._checker
        status = "done" if result.status == "done" else "retry"
        self._recorder.log(job, Event(job.payload.kind, {"status": status, "cause": result.cause, "node": node}))
        return list(self._resolve(self._checker.finished(job, result), node))

    def _resolve(self, answers: Iterable[PendingJob | Settled], node: str) -> Iterator[PendingJob]:
        """Turn the row checker's answers into jobs, and record the episodes that turn out to need none."""
        for answer in answers:
            if isinstance(answer, PendingJob):
                yield answer
                continue
            episode = answer.job
            if answer.error:
                failure = JobResult(0, "error", answer.error)
                self._recorder.record(episode, CheckPayload.kind, failure, node, status="error")
            elif self._findings.reason(episode.cell, episode.row):
                self._recorder.record_invalid(episode)
            elif self._recorder.store.has_trajectory(episode.key):
                yield from self._grading.continue_grading(episode, node)  # A stored trajectory is never run again.
            else:
                yield episode
