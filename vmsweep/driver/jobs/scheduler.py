"""Decide which job runs on which node, and when.

The scheduler is pure. It knows nothing of Ray, VMs, files or time, and it causes no effect itself: `assign` yields
steps, and the caller carries them out. Even a group's next job is asked for with a step, since making one may write.

Jobs come in groups that need the same images. A node stays with the groups that it holds, then opens the next group
that no node holds, and only then joins another node's. So images are pulled seldom, and no slot waits for one.
"""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

ACTOR_MIB = 300
IDLE_SNAPSHOTS = 4  # that a node may keep loaded, while nothing needs the memory
GROUPS_AHEAD = 4  # whose images a node may fetch before their turn
_SCANNED = 256  # of the jobs that cannot go just anywhere


class Needs(Protocol):
    @property
    def snapshot(self) -> str | None:
        """Jobs that share a snapshot on a node share its loaded memory."""

    @property
    def memory_mib(self) -> int:
        """Of each of the job's VMs. Their snapshot can grow to as much again."""

    @property
    def vms(self) -> int: ...

    @property
    def alone(self) -> bool:
        """It needs an actor of its own."""

    @property
    def avoid(self) -> Collection[str]:
        """Nodes to use only if there is no other."""

    @property
    def lane(self) -> str:
        """Jobs of one lane are set aside together, and come back in their order."""


T = TypeVar("T", bound=Needs)
Turn = Literal["now", "later", "aside", "never"]
"""A job that must wait until `later` holds up the jobs behind it. One that is set `aside` lets them pass."""


@dataclass(eq=False)
class Group(Generic[T]):
    images: frozenset[str]
    size: int
    """About this many of the group's jobs have not been supplied yet."""
    first: deque[T] = field(default_factory=deque)
    second: deque[T] = field(default_factory=deque)
    peeked: deque[T] = field(default_factory=deque)
    holders: set[str] = field(default_factory=set)
    begun: bool = False
    stacks: frozenset[str] = frozenset()
    """The keys of the stacks that its jobs use."""

    def supply(self, job: T) -> None:
        """Add the group's next new job, in answer to a `Supply` step."""
        self.size = max(0, self.size - 1)
        self.peeked.append(job)

    @property
    def front(self) -> deque[T]:
        return self.first or self.second or self.peeked

    @property
    def waiting(self) -> int:
        return self.size + len(self.first) + len(self.second) + len(self.peeked)


@dataclass(frozen=True)
class Start(Generic[T]):
    node: str
    job: T
    group: Group[T]


@dataclass(frozen=True)
class Fetch:
    node: str
    images: frozenset[str]


@dataclass(frozen=True)
class Unload:
    node: str
    snapshot: str


@dataclass(frozen=True)
class Supply(Generic[T]):
    """The caller is to give the group its next job. If the caller supplies none, the group has no more."""

    group: Group[T]


@dataclass(frozen=True)
class Drop(Generic[T]):
    """The job's turn is `never`, so the scheduler has forgotten it."""

    job: T


Step = Start[T] | Fetch | Unload | Supply[T] | Drop[T]


@dataclass
class _Node(Generic[T]):
    id: str
    slots: int
    free_mib: int
    most_alone: int
    busy: int = 0
    parked: int = 0
    """How many of the `busy` jobs only wait for a service that is down. They keep their memory, but need no slot."""
    alone: int = 0
    users: Counter[str] = field(default_factory=Counter)
    idle: dict[str, int] = field(default_factory=dict)
    """The memory of each snapshot that is loaded but unused, oldest first."""
    held: list[Group[T]] = field(default_factory=list)
    open: OrderedDict[Group[T], None] = field(default_factory=OrderedDict)
    """Those of `held` that may have jobs waiting."""
    urgent: OrderedDict[Group[T], None] = field(default_factory=OrderedDict)
    """Those that may have some in `first`."""

    @property
    def has_slot(self) -> bool:
        return self.busy - self.parked < self.slots

    def cost(self, job: Needs) -> int:
        """If its snapshot were not idle."""
        snapshots = job.snapshot is not None and not self.users[job.snapshot]
        return job.memory_mib * (job.vms + snapshots) + ACTOR_MIB * job.alone

    def fits(self, job: Needs) -> bool:
        # An idle node takes any job: the sweep has checked that each VM fits a node by itself.
        return not self.busy or self.cost(job) <= self.free_mib + sum(self.idle.values())


class Scheduler(Generic[T]):
    def __init__(
        self,
        groups: Iterable[Group[T]],
        turn: Callable[[T], Turn] = lambda job: "now",
        may_run: Callable[[str, Group[T]], bool] = lambda node, group: True,
    ) -> None:
        """`may_run` tells whether a node can get a group's images now. If it cannot, other groups pass that one."""
        self._turn, self._may_run = turn, may_run
        self._live = dict.fromkeys(groups)  # those that may have jobs waiting
        self._unheld = OrderedDict(self._live)
        self._orphans: dict[Group[T], None] = {}  # begun, and their nodes are gone
        self._particular: list[tuple[T, Group[T]]] = []
        self._aside: dict[str, deque[tuple[T, Group[T]]]] = {}  # by lane
        self._nodes: dict[str, _Node[T]] = {}
        self._hungry: dict[str, _Node[T]] = {}

    def add_group(self, group: Group[T]) -> None:
        self._live[group] = self._unheld[group] = None

    def stacks_in_use(self) -> set[str]:
        """Return the keys of the stacks that waiting jobs may need."""
        held_back = (group for _, group in itertools.chain(self._particular, *self._aside.values()))
        return {key for group in {*self._live, *held_back} for key in group.stacks}

    def add_node(self, id: str, slots: int, memory_mib: int, most_alone: int = 2, holds: Collection[str] = ()) -> None:
        """`holds`: the images that it has already."""
        node = self._nodes[id] = self._hungry[id] = _Node(id, slots, memory_mib, most_alone)
        for group in self._live:
            if all(image in holds for image in group.images):
                self._hold(node, group)

    def remove_node(self, id: str) -> None:
        """It gets no further job."""
        self._hungry.pop(id, None)
        for group in self._nodes.pop(id).held if id in self._nodes else []:
            group.holders.discard(id)
            if not group.holders and group in self._live:
                (self._orphans if group.begun else self._unheld)[group] = None

    def release(self, started: Start[T]) -> None:
        if node := self._nodes.get(started.node):
            job = started.job
            node.busy, node.alone = node.busy - 1, node.alone - job.alone
            node.free_mib += job.memory_mib * job.vms + ACTOR_MIB * job.alone
            if job.snapshot is not None:
                node.users[job.snapshot] -= 1
                if not node.users[job.snapshot]:
                    del node.users[job.snapshot]
                    node.idle[job.snapshot] = job.memory_mib
            self._hungry[node.id] = node

    def park(self, jobs_by_node: Mapping[str, int]) -> None:
        """Lend out the slots of this many running jobs on each node, until the next call of this method."""
        for node in self._nodes.values():
            parked, node.parked = node.parked, jobs_by_node.get(node.id, 0)
            if node.parked > parked:
                self._hungry[node.id] = node

    def put_first(self, job: T, group: Group[T]) -> None:
        """For retries and grade jobs: finishing an episode comes before starting another."""
        if job.alone or job.avoid:
            self._particular.append((job, group))
            return
        group.first.appendleft(job)
        self._reopen(group)

    def put_second(self, job: T, group: Group[T]) -> None:
        """For a job that was held back: behind others that were, and before any that is new."""
        group.second.append(job)
        self._reopen(group)

    def _reopen(self, group: Group[T]) -> None:
        self._live[group] = None
        for node in map(self._nodes.__getitem__, group.holders):
            node.open[group] = None
            if group.first:
                node.urgent[group] = None
        if not group.holders:
            self._orphans[group] = None

    def has_waiting(self) -> bool:
        """Tell whether any job is left to start. The answer is exact just after `assign`."""
        return bool(self._particular or self._live or self._aside)

    def unserved(self) -> int:
        """About how many jobs could start now, if there were more nodes."""
        if any(group.front and self._turn(group.front[0]) == "later" for group in self._live):
            return 0  # it is not for want of slots that they wait
        back = sum(len(lane) for lane in self._aside.values() if self._turn(lane[0][0]) == "now")
        # More nodes would only wait with the others for images that no node can get.
        served = (g for g in self._live if not self._nodes or any(self._may_run(node, g) for node in self._nodes))
        return sum(group.waiting for group in served) + len(self._particular) + back

    def _drop_held_back(self) -> Iterator[Drop[T]]:
        """Forget the jobs outside the groups' queues whose turn will never come. A lane is dropped as a whole."""
        waiting, self._particular = self._particular, []
        for job, group in waiting:
            if self._turn(job) == "never":
                yield Drop(job)
            else:
                self._particular.append((job, group))
        for name, lane in list(self._aside.items()):
            if self._turn(lane[0][0]) == "never":
                del self._aside[name]
                yield Drop(lane[0][0])

    def assign(self) -> Iterator[Step[T]]:
        """Yield the steps that fill the free slots. Carry out each step before asking for the next."""
        yield from self._drop_held_back()
        filled = {}
        for may_pull in (False, True):
            if not self.has_waiting():
                break
            for node in list(self._hungry.values()):
                while node.has_slot and (chosen := (yield from self._choose(node, may_pull))):
                    filled[node.id] = node
                    yield from self._start(node, *chosen)
                if not node.has_slot:
                    self._hungry.pop(node.id, None)
        for node in filled.values():
            yield from self._look_ahead(node)

        # Groups that have run out are forgotten, up to the first that has a job, so that `has_waiting` is exact.
        while self._live:
            if (yield from self._head(next(iter(self._live)))) is not None:
                break
        yield from self._drop_held_back()

    def _choose(self, node: _Node[T], may_pull: bool) -> Generator[Step[T], None, tuple[T, Group[T]] | None]:
        """A job that does not fit is waited for, or small ones would starve it."""
        shunned = 0
        for place, (job, group) in enumerate(self._particular[:_SCANNED]):
            if not self._may_run(node.id, group):
                continue
            others = (other for other in self._nodes if other not in job.avoid)
            if node.id in job.avoid and any(self._may_run(other, group) for other in others):
                shunned += 1
            elif self._turn(job) == "now" and not (job.alone and node.alone >= node.most_alone):
                return self._particular.pop(place) if node.fits(job) else None
        if shunned >= node.slots:
            return None  # a node that fails everything at once must not eat the backlog
        for name, lane in self._aside.items():
            if self._turn(lane[0][0]) == "now":
                scanned = enumerate(itertools.islice(lane, _SCANNED))
                usable = [place for place, (_, group) in scanned if self._may_run(node.id, group)]
                held = (place for place in usable if node.id in lane[place][1].holders)
                found = next(held, usable[0] if may_pull and usable else None)
                if found is not None:
                    return self._take_back(name, found) if node.fits(lane[found][0]) else None
        for group in self._candidates(node, may_pull):
            if not self._may_run(node.id, group):
                continue
            if (head := (yield from self._head(group))) is None:
                node.open.pop(group, None)
            elif self._turn(head) == "now":
                if not node.fits(head):
                    del self._hungry[node.id]
                    return None
                return group.front.popleft(), group
            elif node.id not in group.holders:
                break
        return None

    def _take_back(self, name: str, place: int) -> tuple[T, Group[T]]:
        lane = self._aside[name]
        chosen = lane[place]
        del lane[place]
        if not lane:
            del self._aside[name]
        return chosen

    def _candidates(self, node: _Node[T], may_pull: bool) -> Iterator[Group[T]]:
        yield from list(self._orphans)
        for group in _lazily(node.urgent):
            if group.first:
                yield group
            else:
                del node.urgent[group]
        yield from _lazily(node.open)
        if may_pull and node.id in self._hungry:
            yield from _lazily(self._unheld)
            others = [group for group in self._live if node.id not in group.holders]
            yield from sorted(others, key=lambda group: -group.waiting / (len(group.holders) + 1))

    def _head(self, group: Group[T]) -> Generator[Step[T], None, T | None]:
        """Return the group's first job that may run now or later, or None if the group has run out."""
        while True:
            if not group.front:
                yield Supply(group)
            if not group.front:
                group.size = 0
                for index in (self._live, self._unheld, self._orphans):
                    index.pop(group, None)
                return None
            turn = self._turn(group.front[0])
            if turn in ("now", "later"):
                return group.front[0]
            job = group.front.popleft()
            if turn == "aside":
                self._aside.setdefault(job.lane, deque()).append((job, group))
            else:
                yield Drop(job)

    def _hold(self, node: _Node[T], group: Group[T]) -> None:
        if node.id not in group.holders:
            group.holders.add(node.id)
            node.held.append(group)
            node.open[group] = node.urgent[group] = None
            self._unheld.pop(group, None)
            self._orphans.pop(group, None)

    def _start(self, node: _Node[T], job: T, group: Group[T]) -> Iterator[Start[T] | Unload]:
        self._hold(node, group)
        group.begun = True
        node.free_mib += node.idle.pop(job.snapshot or "", 0) - node.cost(job)
        while node.idle and (node.free_mib < 0 or len(node.idle) > IDLE_SNAPSHOTS):
            oldest = next(iter(node.idle))
            node.free_mib += node.idle.pop(oldest)
            yield Unload(node.id, oldest)
        node.busy, node.alone = node.busy + 1, node.alone + job.alone
        if job.snapshot is not None:
            node.users[job.snapshot] += 1
        yield Start(node.id, job, group)

    def _look_ahead(self, node: _Node[T]) -> Iterator[Step[T]]:
        """Take on the next group when those that the node holds would not fill its slots once more."""
        while self._unheld:
            ahead = list(itertools.islice(node.open, GROUPS_AHEAD + node.slots))
            share = sum(group.waiting / len(group.holders) for group in ahead)
            if share >= node.slots or sum(not group.begun for group in ahead) >= GROUPS_AHEAD:
                return
            group = next(iter(self._unheld))
            if not self._may_run(node.id, group):
                return
            if (head := (yield from self._head(group))) is not None:
                if self._turn(head) != "now":
                    return
                self._hold(node, group)
                yield Fetch(node.id, group.images)


def _lazily(index: OrderedDict[Group[T], None]) -> Iterator[Group[T]]:
    """In order, while the caller may remove each as it comes. The first usually serves, so the rest are not copied."""
    while index:
        yield (first := next(iter(index)))
        if first in index:
            yield from list(index)[1:]
            return
