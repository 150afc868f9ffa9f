"""A sweep's plan: its cells, each with its task, model and rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from inspect_ai import Task
from inspect_ai.log import EvalLog

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.grader import Exporter, GradedTask, Grader
from vmsweep.driver.plan import identity, task_refs
from vmsweep.driver.plan.identity import Identity
from vmsweep.driver.plan.rows import Row, RowSource
from vmsweep.records.board import BoardTerms
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.stack import Stack


@dataclass(frozen=True)
class Cell:
    id: str
    identity: Identity
    label: str
    """What tells it from the sweep's other cells, apart from its model."""
    spec: CellSpec
    task: Task
    """With the scorers whose metrics the log is to have."""
    grader: Grader | None
    header: EvalLog
    rows: list[Row]
    epochs: int
    has_code: bool = True
    """False if `task` only stands in for one that is not loaded."""
    source: RowSource | None = None
    """The whole data set, if the task is loaded."""
    exporter: Callable[[str], Exporter] | None = None
    """Makes further files of the cell's results, given the name of its model."""
    family: str | None = None
    """The name under which the folder's cells share this cell's message board, if the folder has one."""

    @functools.cached_property
    def behaviour(self) -> dict[str, Any]:
        return identity.behaviour(self.header, with_scorers=not self.grader)

    @property
    def behaviour_hash(self) -> str:
        return fingerprint(self.behaviour)

    def key(self, row: Row, epoch: int) -> EpisodeKey:
        return EpisodeKey(self.id, str(row.sample.id), epoch)

    def with_rows(self, rows: list[Row]) -> "Cell":
        spec = self.header.eval
        dataset = spec.dataset.model_copy(update={"sample_ids": [row.sample.id for row in rows]})
        header = self.header.model_copy(update={"eval": spec.model_copy(update={"dataset": dataset})})
        return replace(self, rows=rows, header=header)

    @property
    def name(self) -> str:
        return task_refs.short_name(self.header.eval.task)

    @property
    def title(self) -> str:
        return f"{self.spec.model} {self.label}".strip()

    @property
    def vms(self) -> int:
        """How many an episode may have at once."""
        return self.task.vms if isinstance(self.task, GradedTask) else 1

    @property
    def board(self) -> BoardTerms | None:
        return self.task.board if isinstance(self.task, GradedTask) else None

    @property
    def timed(self) -> bool:
        return bool(self.task.time_limit) or (isinstance(self.task, GradedTask) and self.task.timed)

    @property
    def stacks(self) -> list[str]:
        return [row.stack for row in self.rows if row.stack]

    @property
    def scripted(self) -> bool:
        return self.spec.model.startswith("scripted/")


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    stacks: dict[str, Stack]
    """By their keys before pinning."""
    notes: tuple[str, ...] = ()
    """What the user should know about the default folder that was chosen for the plan."""

    def with_cells(self, cells: list[Cell]) -> "Plan":
        """Return a plan of these cells, with just the stacks that their rows need."""
        known = next((cell.source.stacks for cell in cells if cell.source), self.stacks)
        return Plan(cells, {key: known[key] for cell in cells for key in cell.stacks})

    @functools.cached_property
    def largest_vm_mib(self) -> int:
        vms = {key: cell.vms for cell in sorted(self.cells, key=lambda cell: cell.vms) for key in cell.stacks}
        return max(stack.size.memory_mib * vms.get(key, 1) for key, stack in self.stacks.items())
