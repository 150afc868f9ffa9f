"""Which episodes an added scorer has yet to score, and the recording of each attempt. It knows nothing of Ray."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspect_ai import Task
from pydantic import BaseModel

from vmsweep.driver.folder import added_scorers
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.folder.attempts import Attempt
from vmsweep.driver.folder.stored_stacks import StoredStacks
from vmsweep.driver.jobs import pending_job
from vmsweep.driver.jobs.pending_job import Backlog, Peers, PendingJob
from vmsweep.driver.jobs.scheduler import Turn
from vmsweep.driver.jobs.source import JobSource
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.progress import CellProgress, Progress
from vmsweep.driver.results import metrics
from vmsweep.driver.results.stored_sweep import StoredSweep, why_not_restorable
from vmsweep.inspect_api import inspect_private
from vmsweep.records import episode_ids, events
from vmsweep.records.jobs import AttemptStatus, CellSpec, JobResult, ScorePayload
from vmsweep.records.sandbox.stack import Stack

MAX_FIRST_ERRORS = 20  # with no score between them, the fault is the scorer's
EXAMPLES = 3
_UNRESTORABLE = "The scorer needs the sandbox, but "


class CellScores(BaseModel):
    cell: str
    model: str
    label: str
    episodes: int
    scored: int
    tokens: int
    metrics: dict[str, float | None]


class ScoringResult(BaseModel):
    name: str
    cells: list[CellScores]
    problems: list[str]


class ScoreJobs(JobSource):
    def __init__(
        self, stored: StoredSweep, added: AddedScorer, spec: CellSpec, task: Task, note: Callable[[str], None]
    ) -> None:
        super().__init__(Progress({}), note)
        self.added, self.spec = added, spec
        self._stored, self._task = stored, task
        self._episodes = {cell.id: stored.episodes(cell) for cell in stored.cells}
        self._cells: list[Cell] = []
        self._with_vms = False
        self._unscored: dict[str, list[str]] = defaultdict(list)  # by cause
        self._errors = 0
        for cell in stored.cells:
            episodes = self._episodes[cell.id]
            counts = self.progress.cells[cell.id] = CellProgress(cell.spec.model, cell.label, 0)
            for row, epoch in (each for each in episodes if episodes.state(*each) == "scored"):
                counts.planned += 1
                counts.done += episodes.addition(added, row, epoch) is not None
                attempts = stored.store.attempts(added.place(cell.key(row, epoch)))
                counts.tokens += sum(each.tokens_input + each.tokens_output for each in attempts)

    def _lacking(self, cell: Cell, row: Row) -> list[int]:
        episodes = self._episodes[cell.id]
        scored = (epoch for epoch in range(1, cell.epochs + 1) if episodes.state(row, epoch) == "scored")
        return [epoch for epoch in scored if not episodes.addition(self.added, row, epoch)]

    def plan(self, stacks: StoredStacks | None) -> Plan:
        """Of what is left. With no `stacks`, the jobs get no VM."""
        self._with_vms, self._cells, self._errors = stacks is not None, [], 0
        self._unscored.clear()
        for cell in self._stored.cells:
            self.progress.cells[cell.id].failed = 0
            rows = [row if stacks else replace(row, stack=None) for row in cell.rows if self._lacking(cell, row)]
            spec = replace(self.spec, network=cell.spec.network)
            self._cells.append(replace(cell, spec=spec, task=self._task, rows=rows))
        return Plan(self._cells, {key: stacks.get(key) for cell in self._cells for key in cell.stacks if stacks})

    def backlog(self, stacks: Mapping[str, Stack]) -> Backlog:
        def jobs(peers: Peers) -> Iterator[PendingJob]:
            for cell, row in peers:
                for epoch in self._lacking(cell, row):
                    if self._is_open:
                        yield self._job(cell, row, epoch, stacks.get(row.stack or ""))

        aligned = pending_job.peers_in_order(self._cells)
        work = ((peers, sum(len(self._lacking(cell, row)) for cell, row in peers)) for peers in aligned)
        return pending_job.grouped(work, stacks, jobs)

    def _job(self, cell: Cell, row: Row, epoch: int, stack: Stack | None) -> PendingJob:
        """Load an episode. One that cannot be restored is tried with no sandbox, since its scorer may need none."""
        sample = self._episodes[cell.id].sample(row, epoch)
        payload = ScorePayload(self.added.name, cell.header.eval.model, inspect_private.pack(sample))
        if stack is None or why_not_restorable(row, sample):
            return PendingJob(cell, replace(row, stack=None), epoch, None, payload)
        files = self._stored.store.files(cell.key(row, epoch), sample)
        return PendingJob(cell, row, epoch, stack, replace(payload, final_files=files))

    @property
    def _is_open(self) -> bool:
        """Tell whether this pass may go on. A pass with no VMs ends when the scorer is seen to need one."""
        return not self.progress.stopped and self.added.needs_sandbox == self._with_vms

    def turn(self, job: PendingJob) -> Turn:
        return "now" if self._is_open else "never"

    def finished(self, job: PendingJob, result: JobResult, node: str) -> list[PendingJob]:
        counts = self.progress.cells[job.cell.id]
        self.ended(job)
        counts.tokens += result.tokens_input + result.tokens_output
        following = job.retry_after(result) if result.status == "retry" and not result.void else None
        status: AttemptStatus = "retry" if following or result.void else "done" if result.status == "done" else "error"
        cause = result.cause
        if result.needs_sandbox and status == "done":
            status, cause = self._asked_for_sandbox(job)
        elif status == "error":
            self._errors += 1
        place = self.added.place(job.key)
        number, spent = len(self._stored.store.attempts(place)) + 1, (result.tokens_input, result.tokens_output)
        final, has_sample = status != "retry", result.sample is not None
        attempt = Attempt(
            *place, number, job.payload.kind, status, cause, final, has_sample, node, events.now(), *spent
        )
        self._stored.store.add(attempt, result.sample)

        self.progress.finished_here += final
        counts.done += status == "done"
        counts.failed += status == "error"
        if status == "error":
            self._unscored[str(cause)].append(episode_ids.name(*job.key))
        if self._errors >= MAX_FIRST_ERRORS and not self.progress.total("done"):
            self.stop(f"The scorer has failed {MAX_FIRST_ERRORS} times and given no score, so the pass was stopped.")
        return [following] if following else []

    def _asked_for_sandbox(self, job: PendingJob) -> tuple[AttemptStatus, str]:
        if self._with_vms:
            sample = self._episodes[job.cell.id].sample(job.row, job.epoch)
            return "error", f"{_UNRESTORABLE}{why_not_restorable(job.row, sample)}."
        if not self.added.needs_sandbox:
            self.added.needs_sandbox = True
            added_scorers.write(self._stored.folder, self._stored.added)
            self.note("The scorer uses the sandbox, so each episode's files are restored into a fresh VM.")
        return "retry", "the scorer asked for the sandbox"

    def result(self, problems: list[str]) -> ScoringResult:
        cells = []
        for id, counts in self.progress.cells.items():
            kept = metrics.MetricsFile(self._stored.folder, f"{id}-{self.added.key}").kept(counts.done)
            about: dict[str, Any] = {"model": counts.model, "label": counts.label, "tokens": counts.tokens}
            flat = metrics.flat(kept.results.scores) if kept else {}
            cells.append(CellScores(cell=id, episodes=counts.planned, scored=counts.done, metrics=flat, **about))
        causes = Counter({cause: len(names) for cause, names in self._unscored.items()}).most_common(10)
        told = [f"No score for {n} ({', '.join(self._unscored[why][:EXAMPLES])}): {why[:500]}" for why, n in causes]
        return ScoringResult(name=self.added.name, cells=cells, problems=[*told, *self.progress.stopped, *problems])
