"""A node as the driver knows it, and what the pool tells of nodes and workers."""

import math
from dataclasses import dataclass

from vmsweep.driver.jobs.scheduler import ACTOR_MIB
from vmsweep.records.jobs import NodeFacts, WorkerMessage

JOBS_PER_ACTOR = 16  # one event loop, and so one core, serves them all
RESERVED_MIB = 1536  # for the system and Ray


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    facts: NodeFacts
    slots: int
    free_mib: int
    """What Ray found to be free, within its container's limit or its `--memory`."""

    @property
    def actors(self) -> int:
        return min(self.facts.cores, math.ceil(self.slots / JOBS_PER_ACTOR))

    @property
    def largest_vm_mib(self) -> int:
        return self.facts.memory_mib - RESERVED_MIB - ACTOR_MIB * self.actors

    @property
    def vm_memory_mib(self) -> int:
        return min(self.largest_vm_mib, self.free_mib - ACTOR_MIB * self.actors)


@dataclass(frozen=True)
class Joined:
    node: Node
    worker: int
    holds: list[str]


@dataclass(frozen=True)
class Unfit:
    """A node whose first worker did not pass its check."""

    node: str
    error: Exception


@dataclass(frozen=True)
class Leaving:
    """A node that has been given notice."""

    node: str


@dataclass(frozen=True)
class NodeLost:
    node: str
    cause: str


@dataclass(frozen=True)
class WorkerLost:
    node: str
    worker: int
    cause: str
    had_started: bool


@dataclass(frozen=True)
class Sent:
    worker: int
    records: list[WorkerMessage]


Message = Joined | Unfit | Leaving | NodeLost | WorkerLost | Sent
