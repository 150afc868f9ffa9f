"""Describe a node as the driver knows it, and the messages that the actor pool puts in its inbox."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from vmsweep.driver.jobs.scheduler import ACTOR_MIB
from vmsweep.records.jobs import NodeFacts, WorkerMessage

JOBS_PER_ACTOR = 16  # An actor serves its jobs from one event loop, and so from one core.
CORES_PER_VM_ACTOR = 4  # Each actor always lets one of its VMs run, and a VM has up to four CPUs by default.
RESERVED_MIB = 1536  # This much of a node's memory is left to the system and Ray.

AskWorker = Callable[..., Awaitable[Any]]
"""Such a function takes the name of a method and its arguments, and calls that method of one particular worker."""


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    facts: NodeFacts
    slots: int
    """The node may always have this many jobs, as far as its memory allows."""
    most_slots: int
    """The node may have up to this many jobs while it has idle cores."""
    free_mib: int
    """Ray found this much memory to be free, within its container's limit or its `--memory`."""

    @property
    def actors(self) -> int:
        """Return how many shared worker actors the node may run."""
        most = math.ceil(self.facts.cores / CORES_PER_VM_ACTOR) if self.facts.accelerator else self.facts.cores
        return min(most, math.ceil(self.most_slots / JOBS_PER_ACTOR))

    @property
    def largest_vm_mib(self) -> int:
        """Return the memory of the largest VM that the node could run if it ran nothing else."""
        return self.facts.memory_mib - RESERVED_MIB - ACTOR_MIB * self.actors

    @property
    def vm_memory_mib(self) -> int:
        """Return the memory that the scheduler may divide among the node's jobs, until the node reports its load."""
        return min(self.largest_vm_mib, self.free_mib - ACTOR_MIB * self.actors)


@dataclass(frozen=True)
class Joined:
    """A node's first worker has passed its check, so the node can take jobs."""

    node: Node
    worker: int
    holds: list[str]
    """These are the digests of the sweep's images that the node already has."""


@dataclass(frozen=True)
class Unfit:
    """A node's first worker could not be started, or did not pass its check."""

    node: str
    error: Exception


@dataclass(frozen=True)
class Leaving:
    """A node has been told that it will soon be taken away, as happens to a spot instance."""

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
    """This tells whether the worker had passed its check. If it had not, none of its jobs can have crashed it."""


@dataclass(frozen=True)
class Sent:
    """A worker has sent a batch of events, results and requests."""

    worker: int
    records: list[WorkerMessage]


Message = Joined | Unfit | Leaving | NodeLost | WorkerLost | Sent
