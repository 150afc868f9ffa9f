"""Hold each episode back until its row has been validated.

A row is checked just before its turn, so that its checks and its episodes share one pull of its image.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts import splits
from vmsweep.contracts.network_failures import CutOff
from vmsweep.driver.folder.row_findings import CheckResults, RowFinding, RowFindings
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.plan.hashes.row_hashes import plain
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.evidence.runs import GRADE_KEY, RunEvidence
from vmsweep.records.jobs import CheckPayload, JobResult


@dataclass(frozen=True)
class Settled:
    """This job waits for no further check. Its row is valid or invalid or, if there is an `error`, uncheckable."""

    job: PendingJob
    error: str | None = None


class RowChecker:
    """A row checker runs each check once, however many cells and epochs are waiting for its result."""

    def __init__(self, findings: RowFindings, results: CheckResults, note: Callable[[str], None]) -> None:
        self._findings = findings
        self._results = results
        self._note = note
        self._waiting: dict[str, list[PendingJob]] = {}
        """This has the jobs that wait for each check that is under way, by the check's key."""
        self._given_up: dict[str, str] = {}
        """This says why a check has no result and is not tried again in this run, by the check's key."""

    def enter(self, job: PendingJob) -> Iterator[PendingJob | Settled]:
        """Yield the check that the job's row needs next, or `Settled` if it needs none.

        Yield nothing if that check is already under way. The job then comes back from `finished`.
        """
        settled = not job.cell.grader or self._findings.has_finding(job.cell, job.row)
        try:
            check = None if settled else self.next_check(job)
        except OSError:
            raise
        except Exception as error:
            cause = f"the grader raised {loading.describe(error)}"
            self._note_error(job, cause)
            yield Settled(job, cause)
            return
        if check is None:
            yield Settled(job)
        elif (key := _check_key(check)) in self._given_up:
            yield Settled(job, self._given_up[key])
        elif key in self._waiting:
            self._waiting[key].append(job)
        else:
            self._waiting[key] = [job]
            yield check

    def finished(self, check: PendingJob, result: JobResult) -> Iterator[PendingJob | Settled]:
        """Take a check's result. Yield its retry, or else whatever the jobs that waited for it need next."""
        if result.status == "done" and result.sample:
            store = inspect_private.unpack(result.sample).store
            evidence = store.get(GRADE_KEY, {"broke": result.cause or "no evidence"})
            self._results.add(_check_key(check), RunEvidence.model_validate(evidence))
        elif again := check.retry_after(result):
            yield again
            return
        else:
            self._given_up[_check_key(check)] = result.cause or "no cause was given"
        for job in self._waiting.pop(_check_key(check)):
            yield from self.enter(job)

    def next_check(self, job: PendingJob) -> PendingJob | None:
        """Return the first of the row's checks that has no usable result. With none left, store the row's finding."""
        cell, row = job.cell, job.row
        runs = {}
        assert cell.grader
        reason = row.invalid
        if not reason:
            # The generator yields each check, is sent its result, and returns why the row is invalid, if it is.
            checks = cell.grader.validate(row.sample)
            try:
                check = next(checks)
                while True:
                    pending = replace(job, payload=CheckPayload(check.job))
                    run = self._results.get(_check_key(pending)) if job.stack else None
                    if run is None:
                        return pending
                    runs[check.name] = run
                    check = checks.send(run)
            except StopIteration as end:
                reason = end.value
            except CutOff as error:
                if (key := _check_key(pending)) not in self._given_up:
                    self._note_error(job, str(error))
                self._given_up[key] = str(error)
                return pending
        finding = RowFinding(
            task=cell.name,
            sample=str(row.sample.id),
            split=splits.split_of(row.sample.metadata),
            reason=reason,
            difference=cell.grader.difference(row.sample),
            images=job.stack.digests if runs and job.stack else {},
            checks=runs,
        )
        self._findings.add(cell, row, finding)
        if reason:
            name = " of ".join(filter(None, [finding.sample, finding.split]))
            self._note(f"The row {name} is invalid: {reason[:500]}")
        return None

    def _note_error(self, job: PendingJob, cause: str) -> None:
        self._note(f"Error in {job.title}, validation: {cause[:500]}")


def _check_key(check: PendingJob) -> str:
    """Hash all that a check's result depends on, so that equal checks share one result."""
    assert isinstance(check.payload, CheckPayload) and check.cell.grader
    inputs = plain([check.payload.sample, check.cell.grader.checks_key()])
    stack = check.stack and check.stack.model_copy(update={"has_tools": False})  # No check uses Inspect's tools.
    size = stack and [stack.vm_size().model_dump(), stack.processes]
    return fingerprint([inputs, stack and stack.key, size, check.cell.spec.network])
