"""Decide which job runs on which node, and when.

The scheduler is pure. It knows nothing of Ray, VMs, files or time, and it causes no effect itself: `assign` yields
steps, and the caller carries them out. Even a group's next job is asked for with a step, since making one may write.

Jobs come in groups that need the same images. A node holds a group once it has those images or has been told to get
them. A node stays with the groups that it holds, then claims the next group that no node holds, and only then joins
another node's group. So images are pulled seldom, and no slot waits for one.

Start reading at `Scheduler.assign`. `Scheduler._choose` has the order of priorities.
"""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

ACTOR_MIB = 300  # One worker actor takes this much of a node's memory.
NEW_VM_MIB = 256  # Until a node's reports show what a new VM uses, it is expected to use this much.
NEW_SNAPSHOT_MIB = 640  # A snapshot that no job on the node uses is expected to take this much when it is loaded.
MAX_GROUPS_AHEAD = 4  # A node fetches the images of at most this many groups before their turn.
_MAX_SCANNED = 256  # A search among constrained or set-aside jobs looks at this many, which keeps each decision quick.


class Room(NamedTuple):
    """This is an amount of a node's memory and of its disk."""

    memory_mib: float = 0
    disk_mib: float = 0

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(self.memory_mib + times * other.memory_mib, self.disk_mib + times * other.disk_mib)


class Needs(Protocol):
    """The scheduler knows only these properties of a job."""

    @property
    def snapshot(self) -> str | None:
        """Return the key of the job's VM snapshot. Jobs with the same snapshot on a node share its loaded memory."""

    @property
    def reserved(self) -> Room:
        """Return what must be set aside for the job for as long as it runs. That is nothing, unless it was moved."""

    @property
    def alone(self) -> bool:
        """Tell whether the job needs a worker actor of its own."""

    @property
    def avoid(self) -> Collection[str]:
        """Return the nodes that the job should use only if there is no other."""

    @property
    def lane(self) -> str:
        """Return the name of the job's lane. Jobs of one lane are set aside together, and come back in their order."""


T = TypeVar("T", bound=Needs)
Turn = Literal["now", "later", "aside", "never"]
"""The scheduler's caller gives one of these answers when it is asked whether a job may start.

A job that must wait until `later` holds up the jobs behind it. A job that is set `aside` lets them pass. A job whose
turn is `never` is dropped.
"""


@dataclass(eq=False)
class Group(Generic[T]):
    """A group queues jobs that need the same images. Its three queues are served in the order in which they appear."""

    images: frozenset[str]
    size: int
    """About this many of the group's jobs have not been supplied yet."""
    urgent: deque[T] = field(default_factory=deque)
    """Retries and grade jobs wait here, with the newest in front."""
    ready: deque[T] = field(default_factory=deque)
    """Jobs wait here, in order, after something that held them back has ended, such as the check of their row."""
    fresh: deque[T] = field(default_factory=deque)
    """The group's next new job waits here once it has been supplied."""
    holders: set[str] = field(default_factory=set)
    """These nodes hold the group."""
    begun: bool = False
    """This tells whether any job of the group has started."""
    stacks: frozenset[str] = frozenset()
    """The group's jobs use the stacks that have these keys."""

    def supply(self, job: T) -> None:
        """Add the group's next new job, in answer to a `Supply` step."""
        self.size = max(0, self.size - 1)
        self.fresh.append(job)

    @property
    def front(self) -> deque[T]:
        """Return the queue from which the group's next job comes. It is empty only if all three are."""
        return self.urgent or self.ready or self.fresh

    @property
    def waiting(self) -> int:
        return self.size + len(self.urgent) + len(self.ready) + len(self.fresh)


@dataclass(frozen=True)
class Start(Generic[T]):
    """The caller is to start the job on the node, and to pass this step to `release` when the job has ended."""

    node: str
    job: T
    group: Group[T]
    cost: Room
    """This much has been taken off the node's room."""


@dataclass(frozen=True)
class Fetch:
    """The caller is to have the node pull these images, which it will need soon."""

    node: str
    images: frozenset[str]


@dataclass(frozen=True)
class Supply(Generic[T]):
    """The caller is to give the group its next job. If the caller supplies none, the group has no more."""

    group: Group[T]


@dataclass(frozen=True)
class Drop(Generic[T]):
    """The job's turn is `never`, so the scheduler has forgotten it."""

    job: T


Step = Start[T] | Fetch | Supply[T] | Drop[T]


@dataclass
class _Node(Generic[T]):
    id: str
    slots: int
    room: Room
    max_alone: int
    busy: int = 0
    parked: int = 0
    """This many of the `busy` jobs only wait for a service that is down. They keep their memory, but need no slot."""
    alone: int = 0
    """This many of the `busy` jobs have a worker actor to themselves."""
    snapshot_users: Counter[str] = field(default_factory=Counter)
    held: list[Group[T]] = field(default_factory=list)
    open_groups: OrderedDict[Group[T], None] = field(default_factory=OrderedDict)
    """These held groups may have jobs waiting."""
    urgent_groups: OrderedDict[Group[T], None] = field(default_factory=OrderedDict)
    """These held groups may have urgent jobs waiting."""

    @property
    def has_slot(self) -> bool:
        return self.busy - self.parked < self.slots

    def cost(self, job: Needs) -> Room:
        """Return what the job is expected to take here."""
        mib = job.reserved.memory_mib
        if job.snapshot is not None:
            mib = max(mib, NEW_VM_MIB) + (0 if self.snapshot_users[job.snapshot] else NEW_SNAPSHOT_MIB)
        if job.alone:
            mib += ACTOR_MIB
        return Room(mib, job.reserved.disk_mib)

    def fits(self, job: Needs) -> bool:
        # An idle node takes any job: the sweep has checked that each VM fits a node by itself.
        return not self.busy or min(self.room.plus(self.cost(job), times=-1)) >= 0


class Scheduler(Generic[T]):
    def __init__(
        self,
        groups: Iterable[Group[T]],
        turn: Callable[[T], Turn] = lambda job: "now",
        may_run: Callable[[str, Group[T]], bool] = lambda node, group: True,
    ) -> None:
        """Begin with these groups and no nodes.

        `turn` tells whether a job may start. `may_run` tells whether a node can get a group's images at the moment. If
        it cannot, other groups pass that one.
        """
        self._turn = turn
        self._may_run = may_run
        # A dictionary whose values are None serves as an ordered set.
        self._unfinished = dict.fromkeys(groups)
        """These groups may have jobs waiting."""
        self._unclaimed = OrderedDict(self._unfinished)
        """These unfinished groups have not begun, and no node holds them."""
        self._abandoned: dict[Group[T], None] = {}
        """These groups have work under way but no node, usually because their nodes are gone. They go first."""
        self._constrained: list[tuple[T, Group[T]]] = []
        """These urgent jobs need an actor of their own or must avoid some node, so they wait outside their groups."""
        self._aside: dict[str, deque[tuple[T, Group[T]]]] = {}
        """This has the jobs that were set aside, by lane."""
        self._nodes: dict[str, _Node[T]] = {}
        self._accepting: dict[str, _Node[T]] = {}
        """These nodes may have room for a job. `assign` visits no others, so full nodes cost it no time."""

    def add_group(self, group: Group[T]) -> None:
        self._unfinished[group] = None
        self._unclaimed[group] = None

    def stacks_in_use(self) -> set[str]:
        """Return the keys of the stacks that waiting jobs may need."""
        unqueued = (group for _, group in itertools.chain(self._constrained, *self._aside.values()))
        return {key for group in {*self._unfinished, *unqueued} for key in group.stacks}

    def add_node(self, id: str, slots: int, memory_mib: int, max_alone: int = 2, holds: Collection[str] = ()) -> None:
        """Start to use a node, which has the images in `holds` and may run `max_alone` jobs in actors of their own."""
        node: _Node[T] = _Node(id, slots=slots, room=Room(memory_mib), max_alone=max_alone)
        self._nodes[id] = node
        self._accepting[id] = node
        for group in self._unfinished:
            if all(image in holds for image in group.images):
                self._claim(node, group)

    def set_room(self, id: str, slots: int, room: Room) -> None:
        """Take a new measurement of a node: how many jobs it may have in all, and its room for further ones."""
        if node := self._nodes.get(id):
            node.slots, node.room = slots, room
            self._accepting[id] = node

    def remove_node(self, id: str) -> None:
        """Give the node no further job, and leave its groups to other nodes."""
        self._accepting.pop(id, None)
        node = self._nodes.pop(id, None)
        if node is None:
            return
        for group in node.held:
            group.holders.discard(id)
            if group.holders or group not in self._unfinished:
                continue
            if group.begun:
                self._abandoned[group] = None
            else:
                self._unclaimed[group] = None

    def release(self, started: Start[T]) -> None:
        """Free the slot and the memory of a job that has ended."""
        node = self._nodes.get(started.node)
        if node is None:
            return
        job = started.job
        node.busy -= 1
        node.room = node.room.plus(started.cost)
        if job.alone:
            node.alone -= 1
        if job.snapshot is not None:
            node.snapshot_users[job.snapshot] -= 1
            if not node.snapshot_users[job.snapshot]:
                del node.snapshot_users[job.snapshot]
        self._accepting[node.id] = node

    def park(self, jobs_by_node: Mapping[str, int]) -> None:
        """Lend out the slots of this many running jobs on each node, until the next call of this method."""
        for node in self._nodes.values():
            parked_before = node.parked
            node.parked = jobs_by_node.get(node.id, 0)
            if node.parked > parked_before:
                self._accepting[node.id] = node

    def put_urgent(self, job: T, group: Group[T]) -> None:
        """Queue a retry or a grade job ahead of all others, since finishing an episode comes before starting one."""
        if job.alone or job.avoid:
            self._constrained.append((job, group))
            return
        group.urgent.appendleft(job)
        self._reopen(group)

    def put_ready(self, job: T, group: Group[T]) -> None:
        """Queue a job that was held back. It goes behind others that were, and ahead of any new job."""
        group.ready.append(job)
        self._reopen(group)

    def _reopen(self, group: Group[T]) -> None:
        """Make the nodes look at a group again, since it has gained a job and they may have seen it run out."""
        self._unfinished[group] = None
        for id in group.holders:
            node = self._nodes[id]
            node.open_groups[group] = None
            if group.urgent:
                node.urgent_groups[group] = None
        if not group.holders:
            self._abandoned[group] = None

    def has_waiting(self) -> bool:
        """Tell whether any job is left to start. The answer is exact just after `assign`."""
        return bool(self._constrained or self._unfinished or self._aside)

    def unserved(self) -> int:
        """Estimate how many jobs could start now if there were more nodes."""
        if any(group.front and self._turn(group.front[0]) == "later" for group in self._unfinished):
            return 0  # The jobs are waiting for something other than slots.
        returning = sum(len(lane) for lane in self._aside.values() if self._lane_turn(lane) == "now")
        queued = sum(group.waiting for group in self._unfinished if self._can_get_images(group))
        return queued + len(self._constrained) + returning

    def _can_get_images(self, group: Group[T]) -> bool:
        """Tell whether a new node could be expected to get the group's images, judging by the present nodes."""
        return not self._nodes or any(self._may_run(node, group) for node in self._nodes)

    def _lane_turn(self, lane: deque[tuple[T, Group[T]]]) -> Turn:
        """Return the turn of a lane that was set aside. Its first job answers for all of them."""
        job, _ = lane[0]
        return self._turn(job)

    def _drop_unqueued(self) -> Iterator[Drop[T]]:
        """Forget the jobs outside the groups' queues whose turn will never come. A lane is dropped as a whole."""
        waiting, self._constrained = self._constrained, []
        for job, group in waiting:
            if self._turn(job) == "never":
                yield Drop(job)
            else:
                self._constrained.append((job, group))
        for name, lane in list(self._aside.items()):
            if self._lane_turn(lane) == "never":
                del self._aside[name]
                job, _ = lane[0]
                yield Drop(job)

    def assign(self) -> Iterator[Step[T]]:
        """Yield the steps that fill the free slots. Carry out each step before asking for the next."""
        yield from self._drop_unqueued()
        filled = {}
        # Every node first takes the jobs whose images it has. Only then may a node take a job that needs a pull.
        for may_pull in (False, True):
            if not self.has_waiting():
                break
            for node in list(self._accepting.values()):
                while node.has_slot:
                    chosen = yield from self._choose(node, may_pull)
                    if chosen is None:
                        break
                    job, group = chosen
                    filled[node.id] = node
                    yield self._start(node, job, group)
                if not node.has_slot:
                    self._accepting.pop(node.id, None)
        for node in filled.values():
            yield from self._look_ahead(node)

        # Groups that have run out are forgotten, up to the first that has a job, so that `has_waiting` is exact.
        while self._unfinished:
            head = yield from self._peek(next(iter(self._unfinished)))
            if head is not None:
                break
        yield from self._drop_unqueued()

    def _choose(self, node: _Node[T], may_pull: bool) -> Generator[Step[T], None, tuple[T, Group[T]] | None]:
        """Take the node's next job off its queue, or return None if the node is to start nothing for now.

        Constrained jobs come first, then jobs that return from being set aside, and then the groups' queues. If the
        chosen job does not fit in memory, the node waits for room, because smaller jobs would otherwise starve it.
        """
        left_to_others = 0
        for index, (job, group) in enumerate(self._constrained[:_MAX_SCANNED]):
            if not self._may_run(node.id, group):
                continue
            if node.id in job.avoid and self._has_better_node(job, group):
                left_to_others += 1
            elif self._turn(job) == "now" and not (job.alone and node.alone >= node.max_alone):
                return self._constrained.pop(index) if node.fits(job) else None
        if left_to_others >= node.slots:
            # The node waits until its failed jobs have started elsewhere. A broken node fails each job at once, and
            # would otherwise work through the whole backlog.
            return None

        for name, lane in self._aside.items():
            if self._lane_turn(lane) != "now":
                continue
            found = self._find_in_lane(node, lane, may_pull)
            if found is not None:
                job, _ = lane[found]
                return self._take_from_lane(name, found) if node.fits(job) else None

        for group in self._candidates(node, may_pull):
            if not self._may_run(node.id, group):
                continue
            head = yield from self._peek(group)
            if head is None:
                node.open_groups.pop(group, None)
            elif self._turn(head) == "now":
                if not node.fits(head):
                    del self._accepting[node.id]
                    return None
                return group.front.popleft(), group
            elif node.id not in group.holders:
                break  # The node pulls no further images while the next group in line has to wait.
        return None

    def _has_better_node(self, job: T, group: Group[T]) -> bool:
        """Tell whether some node that the job need not avoid can get its images."""
        return any(node not in job.avoid and self._may_run(node, group) for node in self._nodes)

    def _find_in_lane(self, node: _Node[T], lane: deque[tuple[T, Group[T]]], may_pull: bool) -> int | None:
        """Return the index of the lane's first job whose group the node holds, or else of one that it may pull for."""
        first_to_pull = None
        for index, (_, group) in enumerate(itertools.islice(lane, _MAX_SCANNED)):
            if not self._may_run(node.id, group):
                continue
            if node.id in group.holders:
                return index
            if may_pull and first_to_pull is None:
                first_to_pull = index
        return first_to_pull

    def _take_from_lane(self, name: str, index: int) -> tuple[T, Group[T]]:
        lane = self._aside[name]
        chosen = lane[index]
        del lane[index]
        if not lane:
            del self._aside[name]
        return chosen

    def _candidates(self, node: _Node[T], may_pull: bool) -> Iterator[Group[T]]:
        """Yield the groups from which the node might take a job, best first."""
        yield from list(self._abandoned)
        for group in _iterate_lazily(node.urgent_groups):
            if group.urgent:
                yield group
            else:
                del node.urgent_groups[group]
        yield from _iterate_lazily(node.open_groups)
        if may_pull and node.id in self._accepting:
            yield from _iterate_lazily(self._unclaimed)
            # As a last resort, the node joins the group that has the most waiting jobs for each node that serves it.
            others = [group for group in self._unfinished if node.id not in group.holders]
            yield from sorted(others, key=lambda group: -group.waiting / (len(group.holders) + 1))

    def _peek(self, group: Group[T]) -> Generator[Step[T], None, T | None]:
        """Return the group's first job that may run now or later, and leave it in its queue.

        Jobs ahead of it are set aside or dropped. If the group has run out, forget the group and return None.
        """
        while True:
            if not group.front:
                yield Supply(group)
            if not group.front:
                group.size = 0
                for groups in (self._unfinished, self._unclaimed, self._abandoned):
                    groups.pop(group, None)
                return None
            turn = self._turn(group.front[0])
            if turn in ("now", "later"):
                return group.front[0]
            job = group.front.popleft()
            if turn == "aside":
                self._aside.setdefault(job.lane, deque()).append((job, group))
            else:
                yield Drop(job)

    def _claim(self, node: _Node[T], group: Group[T]) -> None:
        """Make the node a holder of the group."""
        if node.id not in group.holders:
            group.holders.add(node.id)
            node.held.append(group)
            node.open_groups[group] = None
            node.urgent_groups[group] = None
            self._unclaimed.pop(group, None)
            self._abandoned.pop(group, None)

    def _start(self, node: _Node[T], job: T, group: Group[T]) -> Start[T]:
        """Take a slot and the job's cost off the node."""
        self._claim(node, group)
        group.begun = True
        cost = node.cost(job)
        node.room = node.room.plus(cost, times=-1)
        node.busy += 1
        if job.alone:
            node.alone += 1
        if job.snapshot is not None:
            node.snapshot_users[job.snapshot] += 1
        return Start(node.id, job, group, cost)

    def _look_ahead(self, node: _Node[T]) -> Iterator[Step[T]]:
        """Claim further groups and fetch their images, while the node's own would not fill its slots once more."""
        while self._unclaimed:
            ahead = list(itertools.islice(node.open_groups, MAX_GROUPS_AHEAD + node.slots))
            own_jobs = sum(group.waiting / len(group.holders) for group in ahead)
            if own_jobs >= node.slots or sum(1 for group in ahead if not group.begun) >= MAX_GROUPS_AHEAD:
                return
            group = next(iter(self._unclaimed))
            if not self._may_run(node.id, group):
                return
            head = yield from self._peek(group)
            if head is not None:
                if self._turn(head) != "now":
                    return
                self._claim(node, group)
                yield Fetch(node.id, group.images)


def _iterate_lazily(groups: OrderedDict[Group[T], None]) -> Iterator[Group[T]]:
    """Yield the groups in order, while the caller may remove each one as it comes.

    The first group usually has a job, so the others are copied only if the caller keeps that group and asks for more.
    """
    while groups:
        first = next(iter(groups))
        yield first
        if first in groups:
            yield from list(groups)[1:]
            return
