"""The driver's loop: hand out jobs as slots free up, and take in what comes back."""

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
from vmsweep.driver.dispatch.messages import Joined, Leaving, Message, NodeLost, Sent, Unfit, WorkerLost
from vmsweep.driver.dispatch.pull_waits import AskWorker, LatePins, PullWaits
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Drop, Fetch, Group, Scheduler, Start, Supply, Turn, Unload
from vmsweep.driver.jobs.source import JobSource
from vmsweep.driver.models.outages import DEFAULT_PATIENCE_MINUTES
from vmsweep.driver.models.permits import Permits
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.records.board import BoardCall
from vmsweep.records.events import Event
from vmsweep.records.jobs import CheckPayload, Job, JobResult, WorkerMessage
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.sandbox.pull_limits import PullAllowance
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings


@dataclass
class _Running:
    worker: int
    start: Start[PendingJob]
    node_name: str
    void: str | None = None
    """Why its result cannot count, whatever it is."""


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
    ) -> None:
        """`unusable` says, by their keys, why some of the `stacks` cannot start. Their jobs end as errors at once.

        Any other stack that is not pinned waits for its registry, and is given to `record_pins` once it is pinned.
        """
        self._pool, self._membership, self._source, self._stacks = pool, membership, source, dict(stacks)
        self._unusable, self._log, self._watcher = dict(unusable), log, watcher
        patience = 60 * (settings.model_patience or DEFAULT_PATIENCE_MINUTES)
        self._calls = Permits(settings.max_connections, patience, self._void)
        self._backlog = source.backlog(self._stacks)
        groups = list(self._backlog)
        needed = {key for group in groups for key in group.stacks} - unusable.keys()
        unpinned = {key: stack for key, stack in stacks.items() if key in needed and not stack.is_pinned}
        self._late, self._record_pins = LatePins(unpinned, self._ask_any_node), record_pins
        self._unpinned_groups = [group for group in groups if not group.stacks.isdisjoint(unpinned)]
        self._pulls = PullWaits(self._ask_node, self._wanted_stacks, self._tell)
        ready = [group for group in groups if group.stacks.isdisjoint(unpinned)]
        self._scheduler = Scheduler(ready, self._turn, self._pulls.may_run)
        self._homes = {image: group for group in ready for image in group.images}
        self._ids = itertools.count(1)
        # Only a job that is in here can commit, so a result from a worker given up for dead is dropped.
        self._running: dict[int, _Running] = {}
        self._episodes: Counter[str] = Counter()  # running, by model
        self._blocked: set[str] = set()  # the cells whose new episodes would only wait with them
        self._others_can_run = False

    async def run(self, first: Joined) -> None:
        with contextlib.closing(self._pulls), contextlib.closing(self._late):
            self._take(first)
            await self._loop()

    async def _loop(self) -> None:
        due = 0.0
        while True:
            failed_at_once = self._hand_out()
            self._answer_calls()
            self._log.flush()
            self._watcher.update(self._source.progress)
            if not self._running and not self._scheduler.has_waiting() and not self._awaits_pins():
                return
            if time.monotonic() >= due:
                due = time.monotonic() + 1
                self._watch_models()
                self._pulls.advance()
                self._take_late_pins()
                if not self._membership.resize(self._scheduler):
                    self._source.stop("No node is left that can run the sweep. The same command resumes it.")
                    return
            try:
                async with asyncio.timeout(0.001 if failed_at_once else 1):
                    message = await self._pool.inbox.get()
            except TimeoutError:
                continue
            self._take(message)

    def _awaits_pins(self) -> bool:
        """Tell whether episodes that may still be run are waiting for their tags to be looked up."""
        if not self._unpinned_groups:
            return False
        cells = {id: cell for id, cell in self._source.progress.cells.items() if cell.remaining and not cell.stopped}
        # The source notices the end of the budget only when it is offered a job, and these jobs are not offered yet.
        if reason := next(filter(None, map(self._source.budget.refusal, cells)), None):
            self._source.stop(reason)
            return False
        return bool(cells)

    def _take_late_pins(self) -> None:
        if not (settled := self._late.advance(self._stacks)):
            return
        for key, stack in settled.items():
            if isinstance(stack, str):
                self._unusable[key] = stack
        pinned = {key: stack for key, stack in settled.items() if isinstance(stack, Stack)}
        try:
            self._record_pins(pinned)
        except InputError as error:  # a tag no longer stands for the digest in the folder's manifest
            self._source.stop(str(error))
            self._unpinned_groups.clear()
            return
        self._stacks.update(pinned)
        self._pool.images += [image for stack in pinned.values() for image in stack.images.values()]
        for group in [group for group in self._unpinned_groups if group.stacks.isdisjoint(self._late.stacks)]:
            self._unpinned_groups.remove(group)
            group.images = frozenset(each.digest for key in group.stacks for each in self._stacks[key].images.values())
            self._homes |= dict.fromkeys(group.images, group)
            self._scheduler.add_group(group)

    def _ask_node(self, node: str) -> AskWorker:
        return functools.partial(self._pool.ask, next(iter(self._pool.workers(node)), -1))

    def _ask_any_node(self) -> AskWorker | None:
        return next((self._ask_node(node) for node in self._pool.nodes if self._pool.workers(node)), None)

    def _wanted_stacks(self) -> dict[str, Stack]:
        keys = self._scheduler.stacks_in_use() | {each.start.job.snapshot for each in self._running.values()}
        return {key: stack for key, stack in self._stacks.items() if key in keys and key not in self._unusable}

    def _tell(self, text: str) -> None:
        self._log.add(Event("setup", {"text": text}))
        self._watcher.note(text)

    def _turn(self, pending: PendingJob) -> Turn:
        """An episode that would only queue for its model waits here, with no VM and no clock running."""
        turn, model, task = self._source.turn(pending), pending.cell.spec.model, pending.cell.task
        if turn == "never" or not pending.payload.runs_agent:
            return turn
        if pending.cell.id in self._blocked:  # even if it waits for the budget too, it must let the others pass
            return "aside" if self._others_can_run else "later"
        if turn != "now":
            return turn
        limit, queued = self._calls.throttle.load(model, self._own_limit(pending, task.config.max_connections))
        # Inspect's time limit counts the wait, so such a task gets no more episodes than connections.
        return "later" if (self._episodes[model] if pending.cell.timed else queued) >= limit else "now"

    def _own_limit(self, pending: PendingJob, asked: int | None) -> int | None:
        """Return a caller's own limit on connections. As in Inspect, `--max-connections` replaces the task's."""
        is_replaced = self._calls.max_connections and asked == pending.cell.task.config.max_connections
        return None if is_replaced else asked

    def _watch_models(self) -> None:
        """Stop the models that have failed for too long, and keep those that are down from holding up the others."""
        calls, cells = self._calls, self._source.progress.cells
        calls.outages.advance(time.monotonic())
        for model, reason in calls.outages.hopeless().items():
            self._close_model(model, reason, everything=True)
        down = calls.outages.down()
        stuck = [self._running[job].start for job in self._running.keys() & calls.jobs_calling(down)]
        self._source.budget.stuck = {each.job.key for each in stuck}
        self._blocked = {each.job.cell.id for each in stuck} | {id for id, cell in cells.items() if cell.model in down}
        self._others_can_run = bool(down) and any(
            id not in self._blocked and not cell.stopped and cell.remaining > cell.running for id, cell in cells.items()
        )
        self._scheduler.park(Counter(each.node for each in stuck))

    def _close_model(self, model: str, reason: str, everything: bool = False) -> None:
        """Stop the model's cells. With `everything`, even end the calls that the service has not yet answered."""
        if model in self._calls.closed and not everything:
            return
        self._calls.close(model, self._calls.closed.get(model, reason))
        self._source.stop(self._calls.closed[model], model=model)
        self._source.progress.stop_model(model)
        for worker in {each.worker for each in self._running.values()}:
            self._pool.send(worker, "close_model", model, self._calls.closed[model], everything)

    def _answer_calls(self) -> None:
        budget = self._source.budget
        keys = budget.paused()
        paused = {job for job, each in self._running.items() if each.start.job.key in keys} if keys else set()
        for worker, answers in self._calls.answers(budget.exhausted, paused).items():
            self._pool.send(worker, "answer", answers)
        waiting = self._calls.outages.waiting()
        models = {model: waiting[model] for model in waiting if model not in self._calls.closed}
        self._source.progress.waiting = models | self._late.waiting | self._pulls.waiting()

    def _hand_out(self) -> bool:
        """Start the jobs that have room. Return whether some failed at once, so that their slots are free again."""
        for node in self._membership.gone():
            self._scheduler.remove_node(node)
            self._pulls.forget(node)
        batches: dict[int, list[Job]] = defaultdict(list)
        doomed = []
        for step in self._scheduler.assign():
            match step:
                case Start(node, pending):
                    job, worker = pending.job(next(self._ids)), self._membership.take_worker(node, pending.alone)
                    self._running[job.id] = running = _Running(worker, step, self._pool.nodes[node].name)
                    self._source.started(pending, running.node_name)
                    if pending.payload.runs_agent:
                        self._episodes[pending.cell.spec.model] += 1
                    if problem := self._unusable.get(pending.snapshot or ""):
                        doomed.append(JobResult(job.id, "error", f"its sandbox cannot start: {problem}"))
                    else:
                        batches[worker].append(job)
                case Supply(group):
                    if following := next(self._backlog[group], None):
                        group.supply(following)
                case Drop(pending):
                    self._source.dropped(pending)
                case Unload(node, snapshot):
                    for worker in self._pool.workers(node):
                        self._pool.send(worker, "unload", self._stacks[snapshot].key)
                case Fetch(node, digests):
                    for worker in self._pool.workers(node)[:1]:
                        self._pool.send(worker, "fetch", [each for each in self._pool.images if each.digest in digests])
        for worker, jobs in batches.items():
            self._pool.submit(worker, jobs)
        for result in doomed:
            self._finish(result)
        return bool(doomed)

    def _take(self, message: Message) -> None:
        match message:
            case Joined():
                self._membership.join(message, self._scheduler)
            case Unfit():
                self._membership.refuse(message)
            case Leaving(node):
                self._membership.drain(node)
            case NodeLost(node, cause):
                self._membership.lose_node(node, cause)
                for job in [job for job, each in self._running.items() if each.start.node == node]:
                    self._calls.release_worker(self._running[job].worker)
                    self._finish(JobResult(job, "retry", f"its node was lost: {cause}", blameless=True))
            case WorkerLost():
                self._lose_worker(message)
            case Sent(worker, records):
                for record in records:
                    self._read(worker, record)

    def _lose_worker(self, lost: WorkerLost) -> None:
        """Any of its jobs may have crashed it. So each runs alone from now on, and only a crash alone is its fault."""
        self._membership.lose_worker(lost)
        self._calls.release_worker(lost.worker)
        jobs = [job for job, each in self._running.items() if each.worker == lost.worker]
        for job in jobs:
            blameless = len(jobs) > 1 or not lost.had_started
            result = JobResult(job, "retry", f"its worker was lost: {lost.cause}", blameless=blameless)
            self._finish(result, isolate=lost.had_started, witness=job == jobs[0])

    def _read(self, worker: int, record: WorkerMessage) -> None:
        match record:
            case Event(job=None):
                self._log.add(record)
                self._watcher.note(record.fields["text"])
            case Event(job=int(job)) if job in self._running:
                self._source.take_event(self._running[job].start.job, record)
            case JobResult(job, pull_limit=PullAllowance() as limit) if job in self._running:
                self._postpone(job, limit)
            case JobResult(job) if job in self._running:
                self._finish(record)
            case BoardCall(number, job, wish) if job in self._running:
                reply = self._source.serve_board(self._running[job].start.job, wish)
                self._pool.send(worker, "answer_board", number, reply)
            case PermitRequest(job=job, most=most) if self._pool.has(worker):
                running = self._running.get(job or 0)
                self._calls.ask(worker, record, self._own_limit(running.start.job, most) if running else most)
                if running and record.model in self._calls.closed:
                    self._source.progress.stop_model(record.model, running.start.job.cell.id)
            case PermitRelease(permit, succeeded):
                self._calls.release((worker, permit), succeeded)
            case CallFailed():
                if cut := self._calls.failed(worker, record):
                    self._log.add(Event("throttle", {"model": cut[0], "connections": cut[1]}))
            case ModelUnavailable(job, model, reason):
                self._close_model(model, reason)
                self._void(job, self._calls.closed[model])
                if running := self._running.get(job or 0):
                    self._source.progress.stop_model(model, running.start.job.cell.id)

    def _void(self, job: int | None, reason: str) -> None:
        if running := self._running.get(job or 0):
            running.void = reason
            self._source.stop(reason, cell=running.start.job.cell.id)  # the model may be its scorer's

    def _release(self, running: _Running) -> None:
        """Free the slot of a job that has ended."""
        self._scheduler.release(running.start)
        if running.start.job.payload.runs_agent:
            self._episodes[running.start.job.cell.spec.model] -= 1

    def _postpone(self, job: int, limit: PullAllowance) -> None:
        """Queue a job again that could not get its image. It has not begun, so neither it nor its node has failed."""
        running = self._running.pop(job)
        node, pending, stack = running.start.node, running.start.job, running.start.job.snapshot or ""
        self._release(running)
        self._membership.give_back(node, running.worker)
        self._source.postponed(pending, f"the pull limit of {limit.host} is reached", running.node_name)
        group = self._group_for(pending, running.start.group)
        group.stacks |= {stack}
        self._scheduler.put_first(pending, group)
        if node in self._pool.nodes:
            self._pulls.refuse(node, stack, limit)

    def _finish(self, result: JobResult, isolate: bool = False, witness: bool = False) -> None:
        """`witness`: how this job fares elsewhere is to tell on its node, even if it is blameless."""
        running = self._running.pop(result.job)
        node, pending = running.start.node, running.start.job
        self._release(running)
        if running.void:
            result = replace(result, status="retry", cause=running.void, void=True)
        elif result.status == "done":
            self._membership.succeeded(node, pending)
        elif witness or not result.blameless:
            self._membership.failed(node, pending)
            pending = replace(pending, avoid=(*pending.avoid, node))
        self._membership.give_back(node, running.worker)
        following = self._source.finished(replace(pending, alone=pending.alone or isolate), result, running.node_name)
        is_check = isinstance(pending.payload, CheckPayload)
        for each in following:
            # An episode that waited for its row's check or for a wave queues behind others that did. A retry or a
            # grade job goes first, since finishing an episode comes before starting another.
            has_waited = each.payload.runs_agent and (is_check or each.key != pending.key)
            put = self._scheduler.put_second if has_waited else self._scheduler.put_first
            put(each, self._group_for(each, running.start.group))

        again = any(each.key == pending.key and each.payload.kind == pending.payload.kind for each in following)
        if result.status != "done" and not result.void and not (result.blameless and again):
            what = f"{pending.title}, {'validation' if is_check else f'epoch {pending.epoch}'}"
            self._watcher.note(f"{'Retrying' if again else 'Error in'} {what}: {(result.cause or '')[:500]}")

    def _group_for(self, pending: PendingJob, group: Group[PendingJob]) -> Group[PendingJob]:
        """That of the job which let it go, unless it needs other images, as one of the next wave may."""
        digests = (image.digest for image in pending.stack.images.values()) if pending.stack else ()
        return next((self._homes.get(digest, group) for digest in digests if digest not in group.images), group)
