"""Answer the workers' requests to call a model, and hold back the episodes whose model is full or down.

`driver/models` makes the decisions about single calls. This module applies them to the sweep's jobs and cells.
"""

import time
from collections import Counter
from collections.abc import Mapping

from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.dispatched_job import DispatchedJob
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Turn
from vmsweep.driver.jobs.source import JobSource
from vmsweep.driver.models.outages import DEFAULT_PATIENCE_MINUTES
from vmsweep.driver.models.permits import Permits
from vmsweep.driver.progress import EventLog
from vmsweep.records.events import Event
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.settings.run_settings import Settings


class ModelGate:
    def __init__(
        self,
        pool: ActorPool,
        source: JobSource,
        running: Mapping[int, DispatchedJob],
        settings: Settings,
        own_limits: Mapping[str, int],
        log: EventLog,
    ) -> None:
        """Begin with no calls. `running` has the running jobs by their ids, and the dispatcher keeps it up to date."""
        self._pool = pool
        self._source = source
        self._running = running
        self._log = log
        patience_seconds = 60 * (settings.model_patience or DEFAULT_PATIENCE_MINUTES)
        self._permits = Permits(settings.max_connections, patience_seconds, self._void_job, own_limits)
        self._episodes_by_model: Counter[str] = Counter()
        """This counts the running episodes of each model."""
        self._blocked_cells: set[str] = set()
        """These cells depend on a model service that is down, so a new episode of theirs would only wait."""
        self._others_can_run = False
        """This tells whether, during an outage, some cell that is not blocked has episodes left to start."""

    def job_started(self, job: PendingJob) -> None:
        if job.payload.runs_agent:
            self._episodes_by_model[job.cell.spec.service] += 1

    def job_ended(self, job: PendingJob) -> None:
        if job.payload.runs_agent:
            self._episodes_by_model[job.cell.spec.service] -= 1

    def release_worker(self, worker: int) -> None:
        """Take back the permits of a worker that has been lost."""
        self._permits.release_worker(worker)

    def turn(self, pending: PendingJob) -> Turn:
        """Tell the scheduler whether a job may start, given the source's answer and the state of the job's model.

        An episode that would only queue for its model waits in the scheduler, with no VM and no clock running.
        """
        turn = self._source.turn(pending)
        if turn == "never" or not pending.payload.runs_agent:
            return turn
        if pending.cell.id in self._blocked_cells:
            # Even if the job waits for the budget too, it must let the other cells pass.
            return "aside" if self._others_can_run else "later"
        if turn != "now":
            return turn
        model = pending.cell.spec.service
        own_limit = self._own_limit(pending, pending.cell.task.config.max_connections)
        limit, queued = self._permits.rate_limits.load(model, own_limit)
        # Inspect's time limit counts the wait for a connection, so a timed task gets no more episodes than connections.
        demand = self._episodes_by_model[model] if pending.cell.timed else queued
        return "later" if demand >= limit else "now"

    def _own_limit(self, pending: PendingJob, asked: int | None) -> int | None:
        """Return a caller's own limit on connections. As in Inspect, `--max-connections` replaces the task's."""
        is_users = "max_connections" in pending.cell.spec.generate_args
        is_replaced = (
            self._permits.max_connections and asked == pending.cell.task.config.max_connections and not is_users
        )
        return None if is_replaced else asked

    def handle_outages(self) -> Counter[str]:
        """Stop the models that have failed for too long, and keep those that are down from holding up the others.

        Return how many jobs on each node are only waiting for a model that is down.
        """
        outages = self._permits.outages
        cells = self._source.progress.cells
        outages.advance(time.monotonic())
        for model, reason in outages.given_up().items():
            self._close_model(model, reason, everything=True)
        down = outages.down()
        stuck = [self._running[job].start for job in self._running.keys() & self._permits.jobs_calling(down)]
        self._source.budget.stuck = {each.job.key for each in stuck}
        self._blocked_cells = {each.job.cell.id for each in stuck}
        self._blocked_cells |= {id for id, cell in cells.items() if cell.service in down}
        self._others_can_run = bool(down) and any(
            id not in self._blocked_cells and not cell.stopped and cell.remaining > cell.running
            for id, cell in cells.items()
        )
        return Counter(each.node for each in stuck)

    def _close_model(self, model: str, reason: str, everything: bool = False) -> None:
        """Stop the model's cells. With `everything`, even end the calls that the service has not yet answered."""
        if model in self._permits.closed and not everything:
            return
        self._permits.close(model, self._permits.closed.get(model, reason))
        self._source.stop(self._permits.closed[model], model=model)
        self._source.progress.stop_model(model)
        for worker in {each.worker for each in self._running.values()}:
            self._pool.send(worker, "close_model", model, self._permits.closed[model], everything)

    def answer_calls(self) -> None:
        """Send workers the permits and refusals for their model calls."""
        budget = self._source.budget
        keys = budget.paused()
        paused = {job for job, each in self._running.items() if each.start.job.key in keys} if keys else set()
        for worker, answers in self._permits.answers(budget.exhausted, paused).items():
            self._pool.send(worker, "answer", answers)

    def waiting(self) -> dict[str, str]:
        """Describe the outage of each model that the sweep is still waiting for."""
        waiting = self._permits.outages.waiting()
        return {model: waiting[model] for model in waiting if model not in self._permits.closed}

    def take_record(self, worker: int, record: PermitRequest | PermitRelease | CallFailed | ModelUnavailable) -> None:
        """Act on what a worker has sent about a model call."""
        match record:
            case PermitRequest(job=job, most=most) if self._pool.has(worker):
                running = self._running.get(job or 0)
                self._permits.ask(worker, record, self._own_limit(running.start.job, most) if running else most)
                if running and record.model in self._permits.closed:
                    self._source.progress.stop_model(record.model, running.start.job.cell.id)
            case PermitRelease(permit, succeeded):
                self._permits.release((worker, permit), succeeded)
            case CallFailed():
                if lowered := self._permits.failed(worker, record):
                    model, connections = lowered
                    self._log.add(Event("throttle", {"model": model, "connections": connections}))
            case ModelUnavailable(job, model, reason):
                self._close_model(model, reason)
                self._void_job(job, self._permits.closed[model])
                if running := self._running.get(job or 0):
                    self._source.progress.stop_model(model, running.start.job.cell.id)

    def _void_job(self, job: int | None, reason: str) -> None:
        """Mark a job's result as one that cannot count, because a model call was refused, and stop its cell."""
        if running := self._running.get(job or 0):
            running.void = reason
            # The cell is stopped by its id, because the refused model may be its scorer's and not its agent's.
            self._source.stop(reason, cell=running.start.job.cell.id)
