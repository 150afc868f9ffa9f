"""Make rows of a task's samples, and find out whether the task draws its samples at random."""

import asyncio
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.compose.stacks import StackReader
from vmsweep.contracts.grader import GradedTask
from vmsweep.driver.plan import planning_step, row_hashes
from vmsweep.driver.plan.row_hashes import RowHasher
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.stack import Stack

FEW_SAMPLES = 10  # so few can come out in the same order by chance, so the task is loaded several times
RELOADS_OF_FEW = 12


@dataclass(frozen=True)
class Row:
    sample: Sample
    hash: str
    stack: str | None
    """A key of `Plan.stacks`. None if it has no sandbox, or is invalid and so needs no image."""
    invalid: str | None
    sandbox: str | None = None
    """The key of its stack, even if it is invalid."""
    other_hashes: tuple[str, ...] = ()
    """The hashes that it has under other spellings of the command, if any differ."""


@dataclass(frozen=True)
class Variation:
    """What differs from one load of a task to the next."""

    order: bool = False
    ids: bool = False
    """An id does not stay with its sample, as when ids are only places in a shuffled order."""
    contents: bool = False
    """The samples themselves differ, as when the task draws some from a larger set, or shuffles their choices."""
    problems: bool = False
    """The samples differ in more than the order of their choices."""


def as_vm(sandbox: SandboxEnvironmentSpec | None, spec: CellSpec) -> SandboxEnvironmentSpec | None:
    if sandbox is not None and sandbox.type not in ("docker", "vm"):
        raise InputError(
            f"The task {spec.task} uses the sandbox {sandbox.type!r}, where model-written code would run beside "
            "your keys or outside vmsweep's VMs. Change it to 'docker' or 'vm'."
        )
    return sandbox and SandboxEnvironmentSpec("vm", sandbox.config)


@dataclass
class RowSource:
    """One cell's whole data set, of which `--limit` or `--sample-id` chooses some rows."""

    task: Task
    spec: CellSpec
    limit: int | tuple[int, int] | None
    sample_ids: list[str] | None
    hasher: RowHasher
    reader: StackReader
    stacks: dict[str, Stack]
    """The stack of every valid row that has been made so far, by its key. All the cells of a plan share this."""

    def chosen(self) -> list[Sample]:
        return list(inspect_private.slice_dataset(self.task.dataset, self.limit, self.sample_ids))

    def has(self, problem: str) -> bool:
        """Tell whether the data set has a sample with this `row_hashes.unordered` hash."""
        return problem in self._problems

    @functools.cached_property
    def _problems(self) -> set[str]:
        return set(map(row_hashes.unordered, self.task.dataset))

    def rows(self, samples: Iterable[Sample]) -> list[Row]:
        rows = asyncio.run(self._rows(list(samples)))
        planning_step.report(planning_step.LOADING)
        return rows

    async def _rows(self, samples: list[Sample]) -> list[Row]:
        task, folder = self.task, inspect_private.task_run_dir(self.task)
        task_spec = inspect_private.resolve_task_sandbox(task, None)
        rows = []
        for number, sample in enumerate(samples, 1):
            planning_step.report(f"reading row {number:,} of {len(samples):,} of {task.name} for {self.spec.model}")
            sample.sandbox = as_vm(sample.sandbox, self.spec)
            key, invalid = None, task.grader.invalid(sample) if isinstance(task, GradedTask) else None
            if spec := await inspect_private.resolve_sandbox(task_spec, sample, task.name, task_dir=folder):
                networked = self.spec.network != "none"
                stack = self.reader.read(spec.config, sample.metadata or {}, Path(folder), networked)
                key = stack.key
                if not invalid:
                    self.stacks.setdefault(key, stack)
            hash, others = self.hasher.hash(sample, key), self.hasher.other_hashes(sample, key)
            rows.append(Row(sample, hash, None if invalid else key, invalid, key, others))
        return rows

    @functools.cached_property
    def unseeded_variation(self) -> Variation:
        """What would vary if vmsweep did not seed Python's and NumPy's generators. This loads the task again."""
        return self._variation(range(1, 1 + self._reloads))

    @functools.cached_property
    def variation(self) -> Variation:
        """What varies all the same, because the task draws from a source that has no seed. This loads it again."""
        return self._variation([0] * self._reloads)

    @property
    def _reloads(self) -> int:
        if isinstance(self.task, GradedTask):
            return 0  # the built-in tasks draw nothing at random
        return RELOADS_OF_FEW if len(self.task.dataset) <= FEW_SAMPLES else 1

    def _variation(self, seeds: Iterable[int]) -> Variation:
        first = None
        for seed in seeds:
            first = first or _listing(self.task)
            again = _listing(loading.load_task(self.spec, seed))
            if again != first:
                questions = {each.id: each.question for each in first}
                return Variation(
                    order=True,
                    ids=any(questions.get(each.id, each.question) != each.question for each in again)
                    or questions.keys().isdisjoint(each.id for each in again),
                    contents=sorted(each[1:] for each in first) != sorted(each[1:] for each in again),
                    problems=sorted(each.problem for each in first) != sorted(each.problem for each in again),
                )
        return Variation()


class _Listed(NamedTuple):
    id: str
    question: str
    problem: str
    choice_order: str


def _listing(task: Task) -> list[_Listed]:
    """List each sample's id, with hashes of its parts. Inspect numbers the samples that have no id."""
    return [
        _Listed(
            str(place if sample.id is None else sample.id),
            row_hashes.question(sample),
            row_hashes.unordered(sample),
            fingerprint([sample.choices, sample.target]),
        )
        for place, sample in enumerate(task.dataset, 1)
    ]
