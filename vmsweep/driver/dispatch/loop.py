"""Run the driver's main loop: hand out jobs as slots free up, and take in what comes back.

The dispatcher joins the other parts. The job source says what is to be done, the scheduler says where and when, the
model gate rations model calls, and the actor pool talks to Ray. All news from the cluster comes through the pool's
inbox, one message at a time.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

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
from vmsweep.driver.dispatch.model_gate import ModelGate
from vmsweep.driver.dispatch.pull_waits import LatePins, PullWaits
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.dispatched_job import DispatchedJob
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Drop, Fetch, Group, Scheduler, Start, Supply
from vmsweep.driver.jobs.source import JobSource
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
        self._running: dict[int, DispatchedJob] = {}
        """Only these jobs can record a result, so a late result from a worker that was given up is ignored."""
        self._models = ModelGate(pool, source, self._running, settings, own_limits or {}, log)

        self._backlog = source.backlog(self._stacks)
        groups = list(self._backlog)
        needed = {key for group in groups for key in group.stacks} - unusable.keys()
        unpinned = {key: stack for key, stack in stacks.items() if key in needed and not stack.is_pinned}
        self._late_pins = LatePins(unpinned, self._ask_any_node)
        self._unpinned_groups = [group for group in groups if not group.stacks.isdisjoint(unpinned)]
        self._pulls = PullWaits(self._ask_node, self._wanted_stacks, self._announce)
        ready = [group for group in groups if group.stacks.isdisjoint(unpinned)]
        self._scheduler = Scheduler(ready, self._models.turn, self._pulls.may_run)
        self._group_by_image = {image: group for group in ready for image in group.images}

        self._ids = itertools.count(1)

    async def run(self, first: Joined) -> None:
        """Run the jobs, beginning on the node that set-up has prepared, until no job or no node is left."""
        with contextlib.closing(self._pulls), contextlib.closing(self._late_pins):
            self._handle(first)
            await self._loop()

    async def _loop(self) -> None:
        next_upkeep = 0.0
        while True:
            failed_at_once = self._start_jobs()
            self._models.answer_calls()
            self._source.progress.waiting = self._models.waiting() | self._late_pins.waiting | self._pulls.waiting()
            self._log.flush()
            self._watcher.update(self._source.progress)
            if not self._running and not self._scheduler.has_waiting() and not self._awaits_pins():
                return
            if time.monotonic() >= next_upkeep:
                next_upkeep = time.monotonic() + _UPKEEP_SECONDS
                self._scheduler.park(self._models.handle_outages())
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
        self._running[id] = DispatchedJob(worker, start, node_name)
        self._source.started(pending, node_name)
        self._models.job_started(pending)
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
                    self._models.release_worker(self._running[job].worker)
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
        self._models.release_worker(lost.worker)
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
            case NodeLoad() if self._pool.has(worker):
                self._membership.take_report(worker, record, self._scheduler)
            case PermitRequest() | PermitRelease() | CallFailed() | ModelUnavailable():
                self._models.take_record(worker, record)

    def _release(self, running: DispatchedJob) -> None:
        """Free the slot of a job that has ended."""
        self._scheduler.release(running.start)
        self._models.job_ended(running.start.job)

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
