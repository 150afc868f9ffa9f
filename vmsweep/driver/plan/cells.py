"""Declare `Plan` and `Cell`, which the planner makes and the rest of the driver reads."""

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
from vmsweep.records.board import BoardSettings
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.stack import Stack


@dataclass(frozen=True)
class Cell:
    """A cell is one task with one model and one value of each axis. Its episodes go into one Inspect log."""

    id: str
    identity: Identity
    label: str
    """The label tells the cell from the sweep's other cells of the same model, as `split=oneoff` does."""
    spec: CellSpec
    task: Task
    """The task carries the scorers whose metrics the cell's log is to have."""
    grader: Grader | None
    header: EvalLog
    rows: list[Row]
    epochs: int
    has_code: bool = True
    """This is false if the task's code is not loaded, so that `task` is only a placeholder."""
    source: RowSource | None = None
    """The source holds the task's whole data set. A cell has one only if its task is loaded."""
    exporter: Callable[[str], Exporter] | None = None
    """Given the name of the cell's model, this returns the exporter that writes further files of the results."""
    family: str | None = None
    """The folder's cells that have the same family share a message board. This is set if the folder stores one."""

    @functools.cached_property
    def behaviour(self) -> dict[str, Any]:
        return identity.behaviour(self.header, with_scorers=not self.grader)

    @property
    def behaviour_hash(self) -> str:
        return fingerprint(self.behaviour)

    def key(self, row: Row, epoch: int) -> EpisodeKey:
        return EpisodeKey(self.id, str(row.sample.id), epoch)

    def with_rows(self, rows: list[Row]) -> "Cell":
        """Return a copy of the cell that has these rows, and whose header lists their ids."""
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
        """Return how many VMs one episode may have at once."""
        return self.task.vms if isinstance(self.task, GradedTask) else 1

    @property
    def board(self) -> BoardSettings | None:
        return self.task.board if isinstance(self.task, GradedTask) else None

    @property
    def timed(self) -> bool:
        """Tell whether an episode's result can depend on how long it takes."""
        return bool(self.task.time_limit) or (isinstance(self.task, GradedTask) and self.task.timed)

    @property
    def stacks(self) -> list[str]:
        return [row.stack for row in self.rows if row.stack]

    @property
    def scripted(self) -> bool:
        return self.spec.model.startswith("scripted/")


@dataclass(frozen=True)
class Plan:
    """A plan holds the cells of a sweep, and the stacks of containers that their rows need."""

    cells: list[Cell]
    stacks: dict[str, Stack]
    """Each stack is listed under the key that it has before its images are pinned."""
    notes: tuple[str, ...] = ()
    """The notes tell the user about the default folder that was chosen for the plan."""

    def with_cells(self, cells: list[Cell]) -> "Plan":
        """Return a plan of these cells, with just the stacks that their rows need."""
        known = next((cell.source.stacks for cell in cells if cell.source), self.stacks)
        return Plan(cells, {key: known[key] for cell in cells for key in cell.stacks})

    @functools.cached_property
    def largest_vm_mib(self) -> int:
        """Return the most memory that the VMs of any one episode need together."""
        most_vms: dict[str, int] = {}
        for cell in self.cells:
            for key in cell.stacks:
                most_vms[key] = max(most_vms.get(key, 0), cell.vms)
        return max(stack.size.memory_mib * most_vms.get(key, 1) for key, stack in self.stacks.items())
