"""Make rows of a task's samples, and find out whether the task draws its samples at random."""

import asyncio
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.compose.stacks import StackReader
from vmsweep.contracts.grader import GradedTask
from vmsweep.driver.plan import planning_step
from vmsweep.driver.plan.hashes import row_hashes
from vmsweep.driver.plan.hashes.row_hashes import RowHasher
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.inspect_api.solver_code.sandbox_needs import SandboxNeeds
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.stack import Stack

# A data set this small can come out in the same order by chance, so its task is reloaded several times.
FEW_SAMPLES = 10
RELOADS_OF_FEW = 12


@dataclass(frozen=True)
class Row:
    """A row is one sample that a cell runs, together with its hash and its sandbox."""

    sample: Sample
    hash: str
    stack: str | None
    """This is a key of `Plan.stacks`. It is None if the row has no sandbox, or is invalid and so needs no image."""
    invalid: str | None
    """If the task's grader finds that the row cannot be used, this says why."""
    sandbox: str | None = None
    """The row's hash covers this key of its sandbox, even if the row is invalid."""
    plain_stack: str | None = None
    """This is the key of the row's stack without Inspect's tools."""
    other_hashes: tuple[str, ...] = ()
    """The row has these hashes under other spellings of the command, where they differ from `hash`."""


@dataclass(frozen=True)
class Variation:
    """A variation says what differs from one load of a task to the next."""

    order: bool = False
    """The two loads do not list the same samples in the same order. This is true whenever anything differs."""
    ids: bool = False
    """An id does not stay with its sample, as when ids are only places in a shuffled order."""
    contents: bool = False
    """The samples themselves differ, as when the task draws some from a larger set, or shuffles their choices."""
    problems: bool = False
    """The samples differ in more than the order of their choices."""


def as_vm(sandbox: SandboxEnvironmentSpec | None, spec: CellSpec) -> SandboxEnvironmentSpec | None:
    """Turn a Docker sandbox into a VM sandbox with the same configuration, and refuse every other type."""
    if sandbox is not None and sandbox.type not in ("docker", "vm"):
        raise InputError(
            f"The task {spec.task} uses the sandbox {sandbox.type!r}, where model-written code would run beside "
            "your keys or outside vmsweep's VMs. Change it to 'docker' or 'vm'."
        )
    return sandbox and SandboxEnvironmentSpec("vm", sandbox.config)


@dataclass
class RowSource:
    """A row source holds one cell's whole data set, of which `--limit` or `--sample-id` chooses some rows."""

    task: Task
    spec: CellSpec
    limit: int | tuple[int, int] | None
    sample_ids: list[str] | None
    hasher: RowHasher
    reader: StackReader
    stacks: dict[str, Stack]
    """This maps keys to the stacks of all valid rows made so far. All the cells of a plan share it."""
    needs: SandboxNeeds

    def chosen(self) -> list[Sample]:
        """Return the samples that the limit or the sample ids select."""
        return list(inspect_private.slice_dataset(self.task.dataset, self.limit, self.sample_ids))

    def has(self, problem: str) -> bool:
        """Tell whether the data set has a sample with this `row_hashes.unordered` hash."""
        return problem in self._problems

    @functools.cached_property
    def _problems(self) -> set[str]:
        return set(map(row_hashes.problem_hash, self.task.dataset))

    def rows(self, samples: Iterable[Sample]) -> list[Row]:
        """Make a row of each sample, and add the stacks of the valid ones to `stacks`."""
        rows = asyncio.run(self._rows(list(samples)))
        planning_step.report(planning_step.LOADING)
        return self.with_own_stacks(rows)

    def with_own_stacks(self, rows: list[Row]) -> list[Row]:
        """Give rows, which may be another cell's, stacks that have Inspect's tools running only if this task uses them.

        The tools are no part of a row's hash, since Inspect would install them anyway.
        """
        keys: dict[str | None, str] = {}
        for key in {row.plain_stack for row in rows if row.stack and row.plain_stack in self.stacks}:
            stack = self.stacks[key or ""].model_copy(update={"has_tools": self.needs.tools})
            keys[key] = stack.key
            self.stacks.setdefault(keys[key], stack)
        return [
            replace(row, stack=keys[row.plain_stack])
            if row.stack and row.stack != keys.get(row.plain_stack, row.stack)
            else row
            for row in rows
        ]

    async def _rows(self, samples: list[Sample]) -> list[Row]:
        task, folder = self.task, inspect_private.task_run_dir(self.task)
        task_spec = inspect_private.resolve_task_sandbox(task, None)
        rows = []
        for number, sample in enumerate(samples, 1):
            planning_step.report(f"reading row {number:,} of {len(samples):,} of {task.name} for {self.spec.model}")
            sample.sandbox = as_vm(sample.sandbox, self.spec)
            key = hashed_key = None
            invalid = task.grader.invalid(sample) if isinstance(task, GradedTask) else None
            if spec := await inspect_private.resolve_sandbox(task_spec, sample, task.name, task_dir=folder):
                networked = self.spec.network != "none"
                stack = self.reader.read(spec.config, sample.metadata or {}, Path(folder), networked)
                key, hashed_key = stack.key, stack.key_in_rows
                if not invalid:
                    self.stacks.setdefault(key, stack)
            row = Row(
                sample=sample,
                hash=self.hasher.hash(sample, hashed_key),
                stack=None if invalid else key,
                invalid=invalid,
                sandbox=hashed_key,
                plain_stack=key,
                other_hashes=self.hasher.other_hashes(sample, hashed_key),
            )
            rows.append(row)
        return rows

    @functools.cached_property
    def unseeded_variation(self) -> Variation:
        """Load the task again to find what would vary if vmsweep did not seed Python's and NumPy's generators."""
        return self._variation(range(1, 1 + self._reloads))

    @functools.cached_property
    def variation(self) -> Variation:
        """Load the task again to find what varies despite the seed, because the task has other sources of chance."""
        return self._variation([0] * self._reloads)

    @property
    def _reloads(self) -> int:
        if isinstance(self.task, GradedTask):
            return 0  # The built-in tasks draw nothing at random.
        return RELOADS_OF_FEW if len(self.task.dataset) <= FEW_SAMPLES else 1

    def _variation(self, seeds: Iterable[int]) -> Variation:
        """Load the task with each seed in turn, and describe the first load that differs from the cell's own."""
        first = None
        for seed in seeds:
            if first is None:
                first = _listing(self.task)
            again = _listing(loading.load_task(self.spec, seed))
            if again != first:
                return _variation_between(first, again)
        return Variation()


class _ListedSample(NamedTuple):
    id: str
    question: str
    problem: str
    choice_order: str

    @property
    def contents(self) -> tuple[str, str, str]:
        return self.question, self.problem, self.choice_order


def _variation_between(first: list[_ListedSample], second: list[_ListedSample]) -> Variation:
    """Describe how two unequal listings of a data set differ."""
    questions = {each.id: each.question for each in first}
    an_id_has_moved = any(each.id in questions and questions[each.id] != each.question for each in second)
    all_ids_are_new = questions.keys().isdisjoint(each.id for each in second)
    return Variation(
        order=True,
        ids=an_id_has_moved or all_ids_are_new,
        contents=sorted(each.contents for each in first) != sorted(each.contents for each in second),
        problems=sorted(each.problem for each in first) != sorted(each.problem for each in second),
    )


def _listing(task: Task) -> list[_ListedSample]:
    """List each sample's id, with hashes of its parts. Inspect numbers the samples that have no id."""
    return [
        _ListedSample(
            id=str(place if sample.id is None else sample.id),
            question=row_hashes.question_hash(sample),
            problem=row_hashes.problem_hash(sample),
            choice_order=fingerprint([sample.choices, sample.target]),
        )
        for place, sample in enumerate(task.dataset, 1)
    ]
