"""Turn a sweep into cells and their samples. All bad input that needs no worker is found here."""

import itertools
import json
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import MemoryDataset
from inspect_ai.model import GenerateConfig
from pydantic import ValidationError

from vmsweep.common.errors import InputError, MissingInput, unknown
from vmsweep.common.hashing import fingerprint
from vmsweep.common.user_input import validation_errors
from vmsweep.compose.stacks import StackReader
from vmsweep.contracts import splits
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.driver.plan import pairing, task_refs
from vmsweep.driver.plan.cell_maker import CellMaker
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.settings import resolving
from vmsweep.driver.settings.sweep_settings import Sweep, SweepTask
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.jobs import CellSpec
from vmsweep.records.settings.value_types import joined
from vmsweep.tasks import catalog
from vmsweep.tasks.scripted_models import ScriptedAPI
from vmsweep.vm_images.images import source_choice

MAX_CELLS = 10_000
MAX_EPISODES = 10_000_000
CELLS_TO_MEASURE = 3  # After this many cells of a task, its other cells are assumed to be as large on average.
NO_MODEL = "none/none"
EXAMPLE_MODEL = "openai/gpt-6.2-sol"


def make_plan(sweep: Sweep) -> Plan:
    """Load every task with every model and axis value, and return the cells with their rows."""
    tasks = [replace(each, task=task) for each in resolving.tasks_of(sweep) for task in task_refs.expand(each.task)]
    has_model = bool(sweep.models)
    if not has_model and all(map(_may_need_no_model, tasks)):
        sweep = replace(sweep, models=[NO_MODEL])
    defaults = [_checked_defaults(sweep, task) for task in tasks]
    if sum(_cell_count(sweep, task) for task in tasks) > MAX_CELLS:
        raise InputError(f"The sweep has more than {MAX_CELLS} cells. Split it into several.")

    reader = StackReader(sweep.pass_env, sweep.substitutes, joined(sweep.build_network), joined(sweep.image_source))
    maker = CellMaker(sweep, reader)
    cells: list[Cell] = []
    for task, own_defaults in zip(tasks, defaults, strict=True):
        earlier_episodes = sum(len(cell.rows) * cell.epochs for cell in cells)
        size_check = _SizeCheck(earlier_episodes, sweep, task)
        own_cells = []
        for model, *values in itertools.product(sweep.models, *task.vary.values()):
            varied = dict(zip(task.vary, values, strict=True))
            spec = _cell_spec(sweep, task, model, varied)
            loaded = loading.load_task(spec)
            size_check.add(loaded)
            cell = maker.make(task, spec, loaded, label=_label(task, varied, tasks), defaults=own_defaults)
            _require_solutions(cell, task)
            own_cells.append(cell)
        cells += _paired(own_cells, per_model=len(own_cells) // len(sweep.models))

    if not has_model:
        _require_no_prompts(cells)
    reader.substitutes.require_used()
    _require_sample_ids(cells)
    maker.stacks.update(source_choice.of_one_kind(maker.stacks, runs_here=sweep.cluster is None))
    return Plan([], maker.stacks).with_cells(_with_ids(cells))


def _cell_count(sweep: Sweep, task: SweepTask) -> int:
    return len(sweep.models) * math.prod(map(len, task.vary.values()))


def _cell_spec(sweep: Sweep, task: SweepTask, model: str, varied: dict[str, Any]) -> CellSpec:
    params = _with_board_off(task.task, task.params | varied)
    return CellSpec(
        task=task.task,
        params=params,
        model=model,
        model_args=sweep.model_args,
        model_base_url=sweep.model_base_url,
        generate_args=sweep.generate_args,
        network=_network(joined(sweep.network), task.task, params),
        pass_env=tuple(sweep.pass_env),
    )


def _label(task: SweepTask, varied: dict[str, Any], all_tasks: list[SweepTask]) -> str:
    """Name a cell by what tells it from the sweep's other cells, apart from its model."""
    # If one task is listed twice, its parameters tell its cells apart too.
    twins = [other for other in all_tasks if other.task == task.task]
    distinguishing = {
        name: value for name, value in task.params.items() if any(twin.params.get(name) != value for twin in twins)
    }
    shown = as_json(_with_board_off(task.task, distinguishing | varied))
    words = [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in shown.items()]
    if len(all_tasks) > len(twins):
        words.insert(0, task_refs.short_name(task.task).rpartition("@")[2])
    return " ".join(words)


def _require_solutions(cell: Cell, task: SweepTask) -> None:
    """Refuse a cell whose scripted model lacks a solution that one of the valid rows needs."""
    model = cell.task.model
    if model and isinstance(model.api, ScriptedAPI) and not _may_need_no_model(task):
        model.api.require_solutions(row.sample for row in cell.rows if not row.invalid)


def _require_no_prompts(cells: list[Cell]) -> None:
    """Refuse a sweep that has no model, if one of its rows needs one."""
    for cell in cells:
        needs_model = catalog.rules_for(cell.spec.task).needs_model
        if needs_model is None:
            continue
        for row in cell.rows:
            if needs_model(row.sample):
                problem = f"The case {row.sample.id} has a prompt, so it needs a model."
                raise MissingInput(problem, ["--model", EXAMPLE_MODEL])


class _SizeCheck:
    """This check refuses a sweep of too many episodes as soon as that is plain, and not after planning them all."""

    def __init__(self, earlier_episodes: int, sweep: Sweep, task: SweepTask) -> None:
        self._earlier_episodes = earlier_episodes
        self._task = task
        self._cell_count = _cell_count(sweep, task)
        self._episodes_by_cell: list[int] = []

    def add(self, loaded: Task) -> None:
        """Count the episodes of the task's next cell, and raise `InputError` if the sweep will have too many."""
        rows, limit = len(loaded.dataset), self._task.row_limit
        if self._task.sample_ids:
            rows = min(rows, len(self._task.sample_ids))  # A pattern may match more. The next task's check sees that.
        elif limit:
            chosen = slice(*limit) if isinstance(limit, tuple) else slice(limit)
            rows = len(range(rows)[chosen])
        self._episodes_by_cell.append(rows * (self._task.epochs or loaded.epochs or 1))
        episodes = sum(self._episodes_by_cell)
        if len(self._episodes_by_cell) >= CELLS_TO_MEASURE or not self._task.vary:
            episodes = episodes * self._cell_count // len(self._episodes_by_cell)
        if self._earlier_episodes + episodes > MAX_EPISODES:
            raise InputError(
                f"The sweep has about {self._earlier_episodes + episodes:,} episodes, and may have {MAX_EPISODES:,}. "
                "Split it into several."
            )


def _paired(cells: list[Cell], per_model: int) -> list[Cell]:
    """Give the cells of one task the same rows. They come model by model, each with the same axis values in turn."""
    leader = cells[0]
    paired = [leader]
    for cell in cells[1:per_model]:
        paired.append(cell.with_rows(_rows_like_leaders(cell, leader)))

    # A cell of any other model follows the first model's cell that has the same axis values.
    for place, cell in enumerate(cells[per_model:]):
        assert cell.source
        counterpart = place % per_model
        if _row_hashes(cell) == _row_hashes(cells[counterpart]) or cell.source.variation.order:
            rows = paired[counterpart].rows
        else:
            rows = cell.rows  # The task makes its rows for each model.
        paired.append(cell.with_rows(rows))
    return paired


def _rows_like_leaders(cell: Cell, leader: Cell) -> list[Row]:
    """Return a cell's rows, paired with those of the leader, which has the same model and other axis values."""
    assert cell.source and leader.source
    samples = [row.sample for row in leader.rows]
    if not cell.grader:
        return pairing.pair_parameters(cell.source, cell.rows, samples, leader.source)
    differing = {name for name, value in cell.spec.params.items() if value != leader.spec.params[name]}
    if differing == {splits.PARAMETER}:
        return pairing.pair_splits(cell.source, cell.rows, samples)
    return cell.rows


def _row_hashes(cell: Cell) -> list[str]:
    return [row.hash for row in cell.rows]


def _require_sample_ids(cells: list[Cell]) -> None:
    """Refuse a sample id that matches nothing. One that some split or task lacks is fine if another has it."""
    asked: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.source and cell.source.sample_ids:
            for id in cell.source.sample_ids:
                asked[id].append(cell)
    if not asked:
        return
    found = {str(row.sample.id) for cell in cells for row in cell.rows}
    for id in asked:
        if id in found:
            continue
        # The id may be a pattern, so Inspect is asked whether it matches any row.
        chosen = (MemoryDataset([row.sample for row in cell.rows]) for cell in asked[id])
        if not any(len(inspect_private.slice_dataset(each, None, [id], dynamic=True)) for each in chosen):
            raise unknown("sample id", id, {str(sample.id) for cell in asked[id] for sample in cell.task.dataset})


def _with_ids(cells: list[Cell]) -> list[Cell]:
    """Give each cell its id, and refuse a sweep in which two cells are the same."""
    if len({fingerprint(cell.identity.located()) for cell in cells}) < len(cells):
        row_parameters = {name for cell in cells for name in catalog.rules_for(cell.spec.task).row_parameters}
        advice = f", and do not vary {' or '.join(sorted(row_parameters))}" if row_parameters else ""
        raise InputError(f"Two cells are the same. Give each model and axis value once{advice}.")
    named: dict[str, Cell] = {}
    for cell in cells:
        id = cell.identity.new_id(named)
        named[id] = replace(cell, id=id)
    return list(named.values())


def _with_board_off(task: str, params: dict[str, Any]) -> dict[str, Any]:
    """Undo YAML's reading of a bare `off` as false, where `off` turns a task's message board off."""
    board = catalog.rules_for(task).board_parameter
    return params | {board: "off"} if board and params.get(board) is False else params


def _may_need_no_model(task: SweepTask) -> bool:
    """Tell whether the task can be run with no model, because a script plays it or only some of its rows need one."""
    rules = catalog.rules_for(task.task)
    values = {name: [value] for name, value in task.params.items()} | dict(task.vary)
    has_stand_in = any(name in values and all(values[name]) for name in rules.stand_in_parameters)
    return has_stand_in or rules.needs_model is not None


def _network(asked: str | None, task: str, params: dict[str, Any]) -> str:
    """Return a cell's network policy. If the task has a switch for the network, that must agree with the flag."""
    switch = catalog.rules_for(task).network_parameter
    given = params.get(switch) if switch else None
    if given is None:
        return str(NetworkPolicy.parse("none" if asked is None else asked))
    if not isinstance(given, bool):
        raise InputError(f"{switch} is {given!r}. Write true or false.")
    meant = "public" if given else "none"
    if asked is not None and str(NetworkPolicy.parse(asked)) != meant:
        raise InputError(f"{switch}={json.dumps(given)} means --network {meant}, not {asked}. Give only one.")
    return meant


def _checked_defaults(sweep: Sweep, task: SweepTask) -> dict[str, object]:
    """Check a task's parameters and the sweep's model settings, and return the defaults of the parameters."""
    model_flags = [] if sweep.models else ["--model", EXAMPLE_MODEL]
    no_model = "There is no default model."
    try:
        defaults = task_refs.check_parameters(task.task, [*task.params, *task.vary])
    except MissingInput as missing:
        message = f"{no_model} {missing}" if model_flags else str(missing)
        raise MissingInput(message, model_flags + missing.flags) from None
    if model_flags:
        raise MissingInput(no_model, model_flags)
    _check_generate_args(sweep.generate_args)
    return defaults


def _check_generate_args(generate_args: dict[str, Any]) -> None:
    if unknown_names := generate_args.keys() - GenerateConfig.model_fields.keys():
        raise unknown("generation setting", min(unknown_names), GenerateConfig.model_fields)
    try:
        GenerateConfig(**generate_args)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"The generation setting {problem['loc'][0]} is wrong: {validation_errors.cause(problem)}.",
            str(problem["loc"][0]),
        ) from None
