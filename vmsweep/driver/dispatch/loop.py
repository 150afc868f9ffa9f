"""Run the driver's main loop: hand out jobs as slots free up, and take in what comes back.

The dispatcher joins the other parts. The job source says what is to be done, the scheduler says where and when, and the
actor pool talks to Ray. All news from the cluster comes through the pool's inbox, one message at a time.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.membership import Membership
from vmsweep.driver.dispatch.messages import (
    JOBS_PER_ACTOR,
    AskWorker,
    Joined,
    Leaving,
    Message,
    NodeLost,
    Sent,
    Unfit,
    WorkerLost,
)
from vmsweep.driver.dispatch.pull_waits import LatePins, PullWaits
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Drop, Fetch, Group, Scheduler, Start, Supply, Turn
from vmsweep.driver.jobs.source import JobSource
from vmsweep.driver.models.outages import DEFAULT_PATIENCE_MINUTES
from vmsweep.driver.models.permits import Permits
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.records.board import BoardCall
from vmsweep.records.events import Event
from vmsweep.records.jobs import CheckPayload, Job, JobResult, WorkerMessage
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.replay.recording import NewLine
from vmsweep.records.sandbox.node_load import NodeLoad
from vmsweep.records.sandbox.pull_limits import PullAllowance
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings

_UPKEEP_SECONDS = 1  # The loop looks at outages, pull limits and the cluster's size this often.
_NO_WORKER = -1  # No worker has this id, so a question to it raises `WorkerGone`.


@dataclass
class _Running:
    worker: int
    start: Start[PendingJob]
    node_name: str
    void: str | None = None
    """If the job's result cannot count, whatever it turns out to be, this says why."""
    made_progress: bool = False
    """The job has recorded a reply that takes its episode further."""


class Dispatcher:
    def __init__(
        self,
        pool: ActorPool,
        membership: Membership,
        source: JobSource,
        stacks: Mapping[str, Stack],
        unusable: Mapping[str, str],
        settings: Settings,
        log: EventLog,
        watcher: Watcher,
        record_pins: Callable[[dict[str, Stack]], None] = lambda stacks: None,
        own_limits: Mapping[str, int] | None = None,
    ) -> None:
        """Prepare to run the source's jobs.

        `unusable` says, by their keys, why some of the `stacks` cannot start. Their jobs end as errors at once. Any
        other stack that is not pinned waits for its registry, and is given to `record_pins` once it is pinned.
        `own_limits` has the limit on connections of each model that the user has given one of its own.
        """
        self._pool = pool
        self._membership = membership
        self._source = source
        self._stacks = dict(stacks)
        self._unusable = dict(unusable)
        self._log = log
        self._watcher = watcher
        self._record_pins = record_pins
        patience_seconds = 60 * (settings.model_patience or DEFAULT_PATIENCE_MINUTES)
        self._permits = Permits(settings.max_connections, patience_seconds, self._void_job, own_limits or {})

        self._backlog = source.backlog(self._stacks)
        groups = list(self._backlog)
        needed = {key for group in groups for key in group.stacks} - unusable.keys()
        unpinned = {key: stack for key, stack in stacks.items() if key in needed and not stack.is_pinned}
        self._late_pins = LatePins(unpinned, self._ask_any_node)
        self._unpinned_groups = [group for group in groups if not group.stacks.isdisjoint(unpinned)]
        self._pulls = PullWaits(self._ask_node, self._wanted_stacks, self._announce)
        ready = [group for group in groups if group.stacks.isdisjoint(unpinned)]
        self._scheduler = Scheduler(ready, self._turn, self._pulls.may_run)
        self._group_by_image = {image: group for group in ready for image in group.images}

        self._ids = itertools.count(1)
        self._running: dict[int, _Running] = {}
        """Only these jobs can record a result, so a late result from a worker that was given up is ignored."""
        self._episodes_by_model: Counter[str] = Counter()
        """This counts the running episodes of each model."""
        self._blocked_cells: set[str] = set()
        """These cells depend on a model service that is down, so a new episode of theirs would only wait."""
        self._others_can_run = False
        """This tells whether, during an outage, some cell that is not blocked has episodes left to start."""

    async def run(self, first: Joined) -> None:
        """Run the jobs, beginning on the node that set-up has prepared, until no job or no node is left."""
        with contextlib.closing(self._pulls), contextlib.closing(self._late_pins):
            self._handle(first)
            await self._loop()

    async def _loop(self) -> None:
        next_upkeep = 0.0
        while True:
            failed_at_once = self._start_jobs()
            self._answer_calls()
            self._log.flush()
            self._watcher.update(self._source.progress)
            if not self._running and not self._scheduler.has_waiting() and not self._awaits_pins():
                return
            if time.monotonic() >= next_upkeep:
                next_upkeep = time.monotonic() + _UPKEEP_SECONDS
                self._handle_outages()
                self._pulls.advance()
                self._take_late_pins()
                if not self._membership.resize(self._scheduler):
                    self._source.stop("No node is left that can run the sweep. The same command resumes it.")
                    return
            try:
                async with asyncio.timeout(0.001 if failed_at_once else _UPKEEP_SECONDS):
                    message = await self._pool.inbox.get()
            except TimeoutError:
                continue
            self._handle(message)

    def _awaits_pins(self) -> bool:
        """Tell whether episodes that may still be run are waiting for their tags to be looked up."""
        if not self._unpinned_groups:
            return False
        cells = [id for id, cell in self._source.progress.cells.items() if cell.remaining and not cell.stopped]
        # The source notices the end of the budget only when it is offered a job, and these jobs are not offered yet.
        for cell in cells:
            if reason := self._source.budget.refusal(cell):
                self._source.stop(reason)
                return False
        return bool(cells)

    def _take_late_pins(self) -> None:
        """Record the stacks that have been pinned since set-up, and give their groups to the scheduler."""
        settled = self._late_pins.advance(self._stacks)
        if not settled:
            return
        for key, stack in settled.items():
            if isinstance(stack, str):
                self._unusable[key] = stack
        pinned = {key: stack for key, stack in settled.items() if isinstance(stack, Stack)}
        try:
            self._record_pins(pinned)
        except InputError as error:  # A tag has moved away from the digest in the folder's manifest.
            self._source.stop(str(error))
            self._unpinned_groups.clear()
            return
        self._stacks.update(pinned)
        self._pool.images += [image for stack in pinned.values() for image in stack.images.values()]
        ready = [group for group in self._unpinned_groups if group.stacks.isdisjoint(self._late_pins.stacks)]
        for group in ready:
            self._unpinned_groups.remove(group)
            group.images = frozenset(each.digest for key in group.stacks for each in self._stacks[key].images.values())
            self._group_by_image |= dict.fromkeys(group.images, group)
            self._scheduler.add_group(group)

    def _ask_node(self, node: str) -> AskWorker:
        return functools.partial(self._pool.ask, next(iter(self._pool.workers(node)), _NO_WORKER))

    def _ask_any_node(self) -> AskWorker | None:
        return next((self._ask_node(node) for node in self._pool.nodes if self._pool.workers(node)), None)

    def _wanted_stacks(self) -> dict[str, Stack]:
        """Return the usable stacks that running or waiting jobs need."""
        keys = self._scheduler.stacks_in_use() | {each.start.job.snapshot for each in self._running.values()}
        return {key: stack for key, stack in self._stacks.items() if key in keys and key not in self._unusable}

    def _announce(self, text: str) -> None:
        self._log.add(Event("setup", {"text": text}))
        self._watcher.note(text)

    def _turn(self, pending: PendingJob) -> Turn:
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

    def _handle_outages(self) -> None:
        """Stop the models that have failed for too long, and keep those that are down from holding up the others."""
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
        self._scheduler.park(Counter(each.node for each in stuck))

    def _close_model(self, model: str, reason: str, everything: bool = False) -> None:
        """Stop the model's cells. With `everything`, even end the calls that the service has not yet answered."""
        if model in self._permits.closed and not everything:
            return
        self._permits.close(model, self._permits.closed.get(model, reason))
        self._source.stop(self._permits.closed[model], model=model)
        self._source.progress.stop_model(model)
        for worker in {each.worker for each in self._running.values()}:
            self._pool.send(worker, "close_model", model, self._permits.closed[model], everything)

    def _answer_calls(self) -> None:
        """Send workers the permits and refusals for their model calls, and show what the sweep is waiting for."""
        budget = self._source.budget
        keys = budget.paused()
        paused = {job for job, each in self._running.items() if each.start.job.key in keys} if keys else set()
        for worker, answers in self._permits.answers(budget.exhausted, paused).items():
            self._pool.send(worker, "answer", answers)
        waiting = self._permits.outages.waiting()
        models = {model: waiting[model] for model in waiting if model not in self._permits.closed}
        self._source.progress.waiting = models | self._late_pins.waiting | self._pulls.waiting()

    def _start_jobs(self) -> bool:
        """Start the jobs that have room. Return whether some failed at once, so that their slots are free again."""
        for node in self._membership.take_departed():
            self._scheduler.remove_node(node)
            self._pulls.forget(node)
        batches: dict[int, list[Job]] = defaultdict(list)
        cannot_start: list[JobResult] = []
        for step in self._scheduler.assign():
            match step:
                case Start(job=pending):
                    job, worker = self._begin(step)
                    if problem := self._unusable.get(pending.snapshot or ""):
                        cannot_start.append(JobResult(job.id, "error", f"its sandbox cannot start: {problem}"))
                    else:
                        batches[worker].append(job)
                case Supply(group):
                    if following := next(self._backlog[group], None):
                        group.supply(following)
                case Drop(pending):
                    self._source.dropped(pending)
                case Fetch(node, digests):
                    if workers := self._pool.workers(node):  # A node's workers share its cache, so any one will do.
                        images = [image for image in self._pool.images if image.digest in digests]
                        self._pool.send(workers[0], "fetch", images)
        for worker, jobs in batches.items():
            self._pool.submit(worker, jobs)
        for result in cannot_start:
            self._finish(result)
        return bool(cannot_start)

    def _begin(self, start: Start[PendingJob]) -> tuple[Job, int]:
        """Give a job its id and a worker, and count it as running. Return the job and the worker's id."""
        pending = start.job
        id = next(self._ids)
        worker = self._membership.take_worker(id, start)
        node_name = self._pool.nodes[start.node].name
        self._running[id] = _Running(worker, start, node_name)
        self._source.started(pending, node_name)
        if pending.payload.runs_agent:
            self._episodes_by_model[pending.cell.spec.service] += 1
        return pending.job(id, self._source.prepare(pending)), worker

    def _handle(self, message: Message) -> None:
        match message:
            case Joined():
                self._membership.join(message, self._scheduler)
            case Unfit():
                self._membership.refuse(message)
            case Leaving(node):
                self._membership.drain(node)
            case NodeLost(node, cause):
                self._membership.lose_node(node, cause)
                lost_jobs = [job for job, each in self._running.items() if each.start.node == node]
                for job in lost_jobs:
                    self._permits.release_worker(self._running[job].worker)
                    self._finish(JobResult(job, "retry", f"its node was lost: {cause}", blameless=True))
            case WorkerLost():
                self._lose_worker(message)
            case Sent(worker, records):
                for record in records:
                    self._handle_record(worker, record)

    def _lose_worker(self, lost: WorkerLost) -> None:
        """Retry the jobs of a lost worker.

        Any of them may have crashed the worker, so each gets a worker of its own from here on. A job is blamed only for
        a crash of a worker that ran nothing else. The node may be at fault too, so one job is retried elsewhere.

        Only a few jobs at a time can have a worker each. So if the jobs were many, that waits until their second loss.
        """
        self._membership.lose_worker(lost)
        self._permits.release_worker(lost.worker)
        jobs = [job for job, each in self._running.items() if each.worker == lost.worker]
        for job in jobs:
            blameless = len(jobs) > 1 or not lost.had_started
            result = JobResult(job, "retry", f"its worker was lost: {lost.cause}", blameless=blameless)
            is_suspect = len(jobs) <= JOBS_PER_ACTOR or self._running[job].start.job.has_failed_before
            self._finish(result, isolate=lost.had_started and is_suspect, suspect_node=job == jobs[0])

    def _handle_record(self, worker: int, record: WorkerMessage) -> None:
        """Act on one record from a worker. Events, results and board calls of jobs that have ended are ignored."""
        match record:
            case Event(job=None):
                self._log.add(record)
                self._watcher.note(record.fields["text"])
            case Event(job=int(job)) if job in self._running:
                self._source.take_event(self._running[job].start.job, record)
            case NewLine(job) if job in self._running:
                self._running[job].made_progress |= record.is_progress
                self._source.take_line(self._running[job].start.job, record)
            case JobResult(job, pull_limit=PullAllowance() as limit) if job in self._running:
                self._postpone(job, limit)
            case JobResult(job) if job in self._running:
                self._finish(record)
            case BoardCall(number, job, request) if job in self._running:
                reply = self._source.serve_board(self._running[job].start.job, request)
                self._pool.send(worker, "answer_board", number, reply)
            case PermitRequest(job=job, most=most) if self._pool.has(worker):
                running = self._running.get(job or 0)
                self._permits.ask(worker, record, self._own_limit(running.start.job, most) if running else most)
                if running and record.model in self._permits.closed:
                    self._source.progress.stop_model(record.model, running.start.job.cell.id)
            case NodeLoad() if self._pool.has(worker):
                self._membership.take_report(worker, record, self._scheduler)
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

    def _release(self, running: _Running) -> None:
        """Free the slot of a job that has ended."""
        self._scheduler.release(running.start)
        if running.start.job.payload.runs_agent:
            self._episodes_by_model[running.start.job.cell.spec.service] -= 1

    def _postpone(self, job: int, limit: PullAllowance) -> None:
        """Queue a job again that could not get its image. It has not begun, so neither it nor its node has failed."""
        running = self._running.pop(job)
        node, pending = running.start.node, running.start.job
        stack = pending.snapshot or ""
        self._release(running)
        self._membership.return_worker(job, node, running.worker)
        self._source.postponed(pending, f"the pull limit of {limit.host} is reached", running.node_name)
        group = self._group_for(pending, running.start.group)
        group.stacks |= {stack}
        self._scheduler.put_urgent(pending, group)
        if node in self._pool.nodes:
            self._pulls.refuse(node, stack, limit)

    def _finish(self, result: JobResult, isolate: bool = False, suspect_node: bool = False) -> None:
        """Give a job's result to the source, and queue the jobs that follow from it.

        With `isolate`, a retry gets a worker of its own. With `suspect_node`, even a blameless failure is retried on
        another node, and a success there counts against this node.
        """
        running = self._running.pop(result.job)
        node, pending = running.start.node, running.start.job
        self._release(running)
        result.made_progress = running.made_progress
        if running.void:
            result = replace(result, status="retry", cause=running.void, void=True)
        elif result.status == "done":
            self._membership.succeeded(node, pending)
        elif suspect_node or not result.blameless:
            self._membership.failed(node, pending)
            pending = replace(pending, avoid=(*pending.avoid, node))
        self._membership.return_worker(result.job, node, running.worker)
        following = self._source.finished(replace(pending, alone=pending.alone or isolate), result, running.node_name)
        for each in following:
            self._queue_following(each, pending, running.start.group)
        self._note_failure(pending, result, following)

    def _queue_following(self, job: PendingJob, ended: PendingJob, ended_group: Group[PendingJob]) -> None:
        """Queue a job that can run because another has ended.

        An episode that waited for its row's check or for a wave queues behind others that did. A retry or a grade job
        goes first, since finishing an episode comes before starting another.
        """
        group = self._group_for(job, ended_group)
        if job.payload.runs_agent and (isinstance(ended.payload, CheckPayload) or job.key != ended.key):
            self._scheduler.put_ready(job, group)
        else:
            self._scheduler.put_urgent(job, group)

    def _note_failure(self, job: PendingJob, result: JobResult, following: list[PendingJob]) -> None:
        """Tell the user if a job has failed, unless a note about its model, node or worker already covers that."""
        is_retried = any(each.key == job.key and each.payload.kind == job.payload.kind for each in following)
        if result.status == "done" or result.void or (result.blameless and is_retried and not result.moved_for):
            return
        action = "Retrying" if is_retried else "Error in"
        part = "validation" if isinstance(job.payload, CheckPayload) else f"epoch {job.epoch}"
        self._watcher.note(f"{action} {job.title}, {part}: {(result.cause or '')[:500]}")

    def _group_for(self, pending: PendingJob, group: Group[PendingJob]) -> Group[PendingJob]:
        """Return the group in which to queue a job: `group`, unless the job needs an image that `group` lacks.

        That can happen to an episode of the next wave, which is released by a job with other images.
        """
        if pending.stack:
            for image in pending.stack.images.values():
                if image.digest not in group.images:
                    return self._group_by_image.get(image.digest, group)
        return group
