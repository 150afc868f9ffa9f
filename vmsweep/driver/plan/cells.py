"""Declare `Plan` and `Cell`, which the planner makes and the rest of the driver reads."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inspect_ai import Task
from inspect_ai.log import EvalLog

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.grader import Exporter, GradedTask, Grader
from vmsweep.driver.plan import task_refs
from vmsweep.driver.plan.hashes import identity
from vmsweep.driver.plan.hashes.identity import Identity
from vmsweep.driver.plan.rows import Row, RowSource
from vmsweep.driver.progress import CellProgress
from vmsweep.records.board import BoardSettings
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.models import SweepModel

TASK_AXIS = "task"


@dataclass(frozen=True)
class CellNames:
    """These names show a cell in tables and reports. They are no part of its identity."""

    model: str
    axes: dict[str, str]
    """This has the name of the cell's value on each axis. In a sweep of several tasks, the task is an axis too."""
    covers: dict[str, list[str]] = field(default_factory=dict)
    """This lists the settings for which the model's name stands, and those for which the condition's name does."""
    hashes: dict[str, str] = field(default_factory=dict)
    """This has a short hash of the value behind each name, under its axis or under `model`."""

    @property
    def label(self) -> str:
        return " ".join(name if axis == TASK_AXIS else f"{axis}={name}" for axis, name in self.axes.items())

    def as_entry(self) -> dict[str, Any]:
        """Return the keys that hold the names in a manifest."""
        names = {"label": self.label, "model_name": self.model, "axes": self.axes}
        return names | {"covers": self.covers, "value_hashes": self.hashes}

    def agreeing_with(self, latest: Mapping[str, Mapping[str, str]]) -> "CellNames":
        """Rename the values of a stored cell that the latest command has left out.

        `latest` has that command's names, by axis and then by hash. A value takes its latest name. If its own name has
        gone to another value, it gets a suffix.
        """
        names = {"model": self.model, **self.axes}
        for axis, hash in self.hashes.items():
            own = latest.get(axis, {})
            if hash in own:
                names[axis] = own[hash]
            elif names[axis] in own.values():
                names[axis] += f" #{hash[:4]}"
        return replace(self, model=names.pop("model"), axes=names)

    @staticmethod
    def of_entry(entry: Mapping[str, Any]) -> "CellNames":
        """Read the names from a cell's entry in a manifest. Format 1 has only one label for all the axes."""
        axes = entry.get("axes", {"cell": entry["label"]} if entry["label"] else {})
        return CellNames(
            entry.get("model_name", entry["model"]), axes, entry.get("covers", {}), entry.get("value_hashes", {})
        )


@dataclass(frozen=True)
class Cell:
    """A cell is one task with one model and one value of each axis. Its episodes go into one Inspect log."""

    id: str
    identity: Identity
    label: str
    """The label tells the cell from the sweep's other cells of the same model, as `split=oneoff` does."""
    names: CellNames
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
    source_recording: bytes = b""
    """If the cell's episodes are branches, this is the recording of the episode that they leave."""

    @functools.cached_property
    def behaviour(self) -> dict[str, Any]:
        return identity.behaviour(self.header, with_scorers=not self.grader)

    @property
    def behaviour_hash(self) -> str:
        return fingerprint(self.behaviour)

    def key(self, row: Row, epoch: int) -> EpisodeKey:
        return EpisodeKey(self.id, str(row.sample.id), epoch)

    def progress(self, planned: int) -> CellProgress:
        """Return running totals for this cell, with nothing done yet."""
        return CellProgress(
            self.spec.model,
            self.label,
            planned,
            model_name=self.names.model,
            axes=self.names.axes,
            service=self.spec.service,
        )

    def with_rows(self, rows: list[Row]) -> "Cell":
        """Return a copy of the cell that has these rows, and whose header lists their ids."""
        spec = self.header.eval
        dataset = spec.dataset.model_copy(update={"sample_ids": [row.sample.id for row in rows]})
        header = self.header.model_copy(update={"eval": spec.model_copy(update={"dataset": dataset})})
        return replace(self, rows=self.source.with_own_stacks(rows) if self.source else rows, header=header)

    def with_agents(self, programs: dict[WantedAgent, AgentProgram]) -> "Cell":
        """Return a copy of the cell that runs these coding agents, and whose header lists them among its packages."""
        versions: dict[str, str] = {each.name: each.version for each in programs.values()}
        spec = self.header.eval.model_copy(update={"packages": self.header.eval.packages | versions})
        return replace(
            self, spec=replace(self.spec, agents=programs), header=self.header.model_copy(update={"eval": spec})
        )

    @property
    def name(self) -> str:
        return task_refs.short_name(self.header.eval.task)

    @property
    def title(self) -> str:
        return f"{self.names.model} {self.label}".strip()

    @property
    def vms(self) -> int:
        """Return how many VMs one episode may have at once."""
        return self.task.vms if isinstance(self.task, GradedTask) else 1

    @property
    def check_vms(self) -> int:
        """Return how many VMs any other job of the cell may have at once."""
        return self.task.check_vms if isinstance(self.task, GradedTask) else 1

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
    """The notes are the warnings that came up in planning, and what the user should know of the default folder."""

    def with_cells(self, cells: list[Cell]) -> "Plan":
        """Return a plan of these cells, with just the stacks that their rows need."""
        known = next((cell.source.stacks for cell in cells if cell.source), self.stacks)
        return Plan(cells, {key: known[key] for cell in cells for key in cell.stacks})

    @property
    def connection_limits(self) -> dict[str, int]:
        """Return the highest `max_connections` that the user has given each model's service, where there is one."""
        limits: dict[str, int] = {}
        for spec in (cell.spec for cell in self.cells):
            own = SweepModel(spec.model, base_url=spec.model_base_url, generate_args=spec.generate_args)
            for each in [own, *spec.overrides.models_of_roles]:
                if limit := each.generate_args.get("max_connections"):
                    service = spec.service_of(each.model, each.base_url)
                    limits[service] = max(int(limit), limits.get(service, 0))
        return limits

    @functools.cached_property
    def largest_vm_mib(self) -> int:
        """Return the most memory that the VMs of any one episode need together, leaving out the generous default."""
        most_vms: dict[str, int] = {}
        for cell in self.cells:
            for key in cell.stacks:
                most_vms[key] = max(most_vms.get(key, 0), cell.vms)
        return max(stack.size.memory_mib * most_vms.get(key, 1) for key, stack in self.stacks.items())
