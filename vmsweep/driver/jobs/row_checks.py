"""Hold each episode back until its row has been validated. A row is checked just before its turn, so that its
checks and its episodes share one pull of its image.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from vmsweep.common.hashing import fingerprint
from vmsweep.driver.folder.row_findings import CheckResults, RowFinding, RowFindings
from vmsweep.driver.jobs.source import PendingJob
from vmsweep.driver.plan.row_hashes import plain
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.evidence.runs import GRADE_KEY, RunEvidence
from vmsweep.records.jobs import JobResult
from vmsweep.records.sandbox.network import CutOff


@dataclass(frozen=True)
class Settled:
    """A ticket whose row is valid, is invalid, or could not be checked."""

    ticket: PendingJob
    error: str | None = None


class RowChecker:
    def __init__(self, findings: RowFindings, results: CheckResults, note: Callable[[str], None]) -> None:
        self._findings = findings
        self._results = results
        self._note = note
        self._waiting: dict[str, list[PendingJob]] = {}
        self._given_up: dict[str, str] = {}

    def enter(self, ticket: PendingJob) -> Iterator[PendingJob | Settled]:
        """A check to run; the ticket, settled; or nothing, if it waits for a check that is already under way."""
        settled = not ticket.cell.grader or self._findings.settled(ticket.cell, ticket.row)
        try:
            check = None if settled else self.next_check(ticket)
        except OSError:
            raise
        except Exception as error:
            yield Settled(ticket, f"the grader raised {loading.describe(error)}")
            return
        if check is None:
            yield Settled(ticket)
        elif (key := _key(check)) in self._given_up:
            yield Settled(ticket, self._given_up[key])
        elif key in self._waiting:
            self._waiting[key].append(ticket)
        else:
            self._waiting[key] = [ticket]
            yield check

    def finished(self, check: PendingJob, result: JobResult) -> Iterator[PendingJob | Settled]:
        if result.status == "done" and result.sample:
            left = inspect_private.unpack(result.sample).store.get(GRADE_KEY, {"broke": result.cause or "no evidence"})
            self._results.add(_key(check), RunEvidence.model_validate(left))
        elif again := check.again(result):
            yield again
            return
        else:
            self._given_up[_key(check)] = result.cause or "no cause was given"
        for ticket in self._waiting.pop(_key(check)):
            yield from self.enter(ticket)

    def next_check(self, ticket: PendingJob) -> PendingJob | None:
        """Return the first of the row's checks that has no usable result. With none left, store the row's finding."""
        cell, row, runs = ticket.cell, ticket.row, {}
        assert cell.grader
        reason = row.invalid
        if not reason:
            checks = cell.grader.validate(row.sample)
            try:
                check = next(checks)
                while True:
                    job = replace(ticket, kind="validate", input=check.job)
                    if not ticket.stack or (run := self._results.get(_key(job))) is None:
                        return job
                    runs[check.name] = run
                    check = checks.send(run)
            except StopIteration as end:
                reason = end.value
            except CutOff as error:
                self._given_up[_key(job)] = str(error)
                return job
        finding = RowFinding(
            task=cell.name,
            sample=str(row.sample.id),
            split=(row.sample.metadata or {}).get("impossible_type"),
            reason=reason,
            difference=cell.grader.difference(row.sample),
            images=ticket.stack.digests if runs and ticket.stack else {},
            checks=runs,
        )
        self._findings.add(cell, row, finding)
        if reason:
            name = " of ".join(filter(None, [finding.sample, finding.split]))
            self._note(f"The row {name} is invalid: {reason[:500]}")
        return None


def _key(check: PendingJob) -> str:
    return fingerprint([plain(check.input), check.stack and check.stack.key, check.cell.recipe.network])
