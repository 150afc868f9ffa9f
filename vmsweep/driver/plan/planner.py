"""Turn a request into cells and their samples. All bad input that needs no worker is found here."""

import copy
import itertools
import json
import math
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai import Epochs, Task, task_with
from inspect_ai.dataset import MemoryDataset
from inspect_ai.log import EvalLog
from inspect_ai.model import GenerateConfig
from pydantic import ValidationError

from vmsweep.common import paths
from vmsweep.common.errors import InputError, MissingInput, is_our_bug, unknown
from vmsweep.common.hashing import fingerprint
from vmsweep.common.user_input import validation_errors
from vmsweep.compose.stacks import StackReader
from vmsweep.contracts.grader import GradedTask
from vmsweep.driver.plan import identity, named_files, pairing, swe_image_source, task_refs
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.identity import Identity, as_json
from vmsweep.driver.plan.row_hashes import RowHasher
from vmsweep.driver.plan.rows import RowSource, as_vm
from vmsweep.driver.settings import prices
from vmsweep.driver.settings.request import Request
from vmsweep.inspect_api import base_urls, inspect_private, loading
from vmsweep.records.jobs import CellSpec
from vmsweep.records.sandbox.network import NetworkPolicy
from vmsweep.records.sandbox.stack import Stack
from vmsweep.tasks.grading.known_bad import PARAMETER as KNOWN_BAD
from vmsweep.tasks.scripted_models import ScriptedAPI

MAX_CELLS = 10_000
MAX_EPISODES = 10_000_000
SIZED_CELLS = 3  # of a task, after which its other cells are taken to be as large
NO_MODEL = "none/none"
EXAMPLE_MODEL = "openai/gpt-6.2-sol"


def make_plan(request: Request) -> Plan:
    parts = [(task, part) for reference, part in request.parts() for task in task_refs.expand(reference)]
    if not request.models and all(_asks_no_model(part, task) for task, part in parts):
        parts = [(task, replace(part, models=[NO_MODEL])) for task, part in parts]
    defaults = [_check_names(part, task) for task, part in parts]
    if sum(len(part.models) * math.prod(map(len, part.axes.values())) for _, part in parts) > MAX_CELLS:
        raise InputError(f"The sweep has more than {MAX_CELLS} cells. Split it into several.")
    reader = StackReader(request.pass_env, request.images, request.build_network, request.image_source)
    stacks: dict[str, Stack] = {}
    cells: list[Cell] = []
    services: dict[tuple[str, str], str | None] = {}
    for (task, part), own_defaults in zip(parts, defaults, strict=True):
        # Where one task is listed twice, its parameters tell its cells apart too.
        twins = [other for name, other in parts if name == task]
        telling = {n: v for n, v in part.params.items() if any(other.params.get(n) != v for other in twins)}
        size = _SizeCheck(sum(len(cell.rows) * cell.epochs for cell in cells), part)
        own_cells = []
        for model, *values in itertools.product(part.models, *part.axes.values()):
            varied = dict(zip(part.axes, values, strict=True))
            params = _as_meant(task, part.params | varied)
            sandboxes = _network(part.network, params), tuple(part.pass_env)
            recipe = CellSpec(task, params, model, part.model_args, part.model_base_url, part.generate_args, *sandboxes)
            loaded = loading.load_task(recipe)
            size.add(loaded)
            shown = as_json(_as_meant(task, telling | varied)).items()
            words = [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in shown]
            name = task_refs.short_name(task).rpartition("@")[2]
            label = " ".join([name] * (len(parts) > len(twins)) + words)
            if (task, model) not in services:
                services[task, model] = _service(recipe, loaded)
            own_cells.append(_cell(part, recipe, loaded, label, own_defaults, reader, stacks, services[task, model]))
        cells += _paired(own_cells, len(own_cells) // len(part.models))
    for cell in (cell for cell in cells if not request.models and cell.recipe.task == task_refs.SUITE):
        for row in (row for row in cell.rows if (row.sample.metadata or {})["prompt"]):
            raise MissingInput(
                f"The case {row.sample.id} has a prompt, so it needs a model.", ["--model", EXAMPLE_MODEL]
            )
    if request.cost_budget is not None:
        prices.require_models({cell.recipe.model for cell in cells} - {NO_MODEL}, request.prices, request.prices_file)
    reader.substitutes.require_used()
    _require_sample_ids(cells)
    stacks.update(swe_image_source.of_one_kind(stacks, runs_here=request.cluster is None))  # the cells share this dict
    return Plan([], stacks).with_cells(_named(cells))


class _SizeCheck:
    """Refuse a sweep of too many episodes as soon as that is plain, and not after planning them all."""

    def __init__(self, earlier_episodes: int, part: Request) -> None:
        self._earlier, self._part = earlier_episodes, part
        self._cells = len(part.models) * math.prod(map(len, part.axes.values()))
        self._sizes: list[int] = []

    def add(self, task: Task) -> None:
        """Count the task of the next cell."""
        part, rows = self._part, len(task.dataset)
        if part.sample_ids:
            rows = min(rows, len(part.sample_ids))  # a pattern may match more, which the next task's check then sees
        elif part.limit:
            rows = len(range(rows)[slice(*part.limit) if isinstance(part.limit, tuple) else slice(part.limit)])
        self._sizes.append(rows * (part.epochs or task.epochs or 1))
        episodes = sum(self._sizes)
        if len(self._sizes) >= SIZED_CELLS or not part.axes:
            episodes = episodes * self._cells // len(self._sizes)
        if self._earlier + episodes > MAX_EPISODES:
            raise InputError(
                f"The sweep has about {self._earlier + episodes:,} episodes, and may have {MAX_EPISODES:,}. "
                "Split it into several."
            )


def _paired(cells: list[Cell], per_model: int) -> list[Cell]:
    """Give the cells of one task the same rows. They come model by model, each with the same axis values in turn."""
    paired, leader = cells[:1], [row.sample for row in cells[0].rows]
    for place, cell in enumerate(cells[1:], 1):
        assert cell.source and cells[0].source
        if place < per_model and not cell.grader:
            rows = pairing.pair_parameters(cell.source, cell.rows, leader, cells[0].source)
        elif place < per_model:
            differing = {name for name, value in cell.recipe.params.items() if value != cells[0].recipe.params[name]}
            rows = pairing.pair_splits(cell.source, cell.rows, leader) if differing == {"split"} else cell.rows
        elif _hashes(cell) == _hashes(cells[place % per_model]) or cell.source.variation.order:
            rows = paired[place % per_model].rows
        else:
            rows = cell.rows  # the task makes its rows for each model
        paired.append(cell.with_rows(rows))
    return paired


def _hashes(cell: Cell) -> list[str]:
    return [row.hash for row in cell.rows]


def _require_sample_ids(cells: list[Cell]) -> None:
    """Refuse a sample id that matches nothing. One that some split or task lacks is fine if another has it."""
    asked: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        for id in (cell.source and cell.source.sample_ids) or []:
            asked[id].append(cell)
    found = {str(row.sample.id) for cell in cells for row in cell.rows} if asked else set()
    for id in (id for id in asked if id not in found):
        chosen = (MemoryDataset([row.sample for row in cell.rows]) for cell in asked[id])
        if not any(len(inspect_private.slice_dataset(each, None, [id], dynamic=True)) for each in chosen):
            raise unknown("sample id", id, {str(sample.id) for cell in asked[id] for sample in cell.task.dataset})


def _named(cells: list[Cell]) -> list[Cell]:
    if len({fingerprint(cell.identity.located()) for cell in cells}) < len(cells):
        raise InputError(
            f"Two cells are the same. Give each model and axis value once, and do not vary {identity.ROW_CHOICE}."
        )
    named: dict[str, Cell] = {}
    for cell in cells:
        id = cell.identity.new_id(named)
        named[id] = replace(cell, id=id)
    return list(named.values())


def _as_meant(task: str, params: dict[str, Any]) -> dict[str, Any]:
    """YAML reads a bare `off` as false."""
    return params | {"board": "off"} if params.get("board") is False and task in task_refs.BUILT_IN.values() else params


def _asks_no_model(request: Request, task: str) -> bool:
    given = {name: [value] for name, value in request.params.items()} | request.axes
    stands_in = any(all(given.get(name, [None])) for name in ("dummy", "predictions"))
    return task == task_refs.SUITE or (stands_in and task in task_refs.BUILT_IN.values())


def _network(asked: str | None, params: dict[str, Any]) -> str:
    """A cell's policy. `allow_internet`, where it is given, must agree with the flag."""
    given = params.get("allow_internet")
    if given is None:
        return str(NetworkPolicy.parse("none" if asked is None else asked))
    if not isinstance(given, bool):
        raise InputError(f"allow_internet is {given!r}. Write true or false.")
    meant = "public" if given else "none"
    if asked is not None and str(NetworkPolicy.parse(asked)) != meant:
        raise InputError(f"allow_internet={json.dumps(given)} means --network {meant}, not {asked}. Give only one.")
    return meant


def _check_names(request: Request, task: str) -> dict[str, object]:
    no_model = [] if request.models else ["--model", EXAMPLE_MODEL]
    message = "There is no default model."
    try:
        defaults = task_refs.defaults(task, [*request.params, *request.axes])
    except MissingInput as missing:
        raise MissingInput(f"{message} {missing}" if no_model else str(missing), no_model + missing.flags) from None
    if no_model:
        raise MissingInput(message, no_model)
    for name in request.generate_args.keys() - GenerateConfig.model_fields.keys():
        raise unknown("generation setting", name, GenerateConfig.model_fields)
    try:
        GenerateConfig(**request.generate_args)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"The generation setting {problem['loc'][0]} is wrong: {validation_errors.cause(problem)}.",
            str(problem["loc"][0]),
        ) from None
    return defaults


def _cell(
    request: Request,
    recipe: CellSpec,
    task: Task,
    label: str,
    defaults: dict[str, object],
    reader: StackReader,
    stacks: dict[str, Stack],
    service: str | None,
) -> Cell:
    """Make a cell, as yet with no id, of a task that has only its own generation settings so far."""
    task_config = as_json(task.config)
    task.config = task.config.merge(GenerateConfig(**recipe.generate_args))
    if task.sample_source or task.early_stopping:
        raise InputError(
            f"The task {recipe.task} chooses its samples while it runs, and a sweep fixes them first. "
            "Give it a plain data set and no early stopping."
        )
    grader = task.grader if isinstance(task, GradedTask) else None
    if grader:
        task_with(task, scorer=grader.scorers())
    epochs = task.epochs = request.epochs or task.epochs or 1
    if request.epochs_reducer:
        try:
            task.epochs_reducer = Epochs(epochs, request.epochs_reducer).reducer
        except (LookupError, ValueError) as error:
            raise InputError(f"--epochs-reducer is wrong: {error}. Try mean, median, max or pass_at_2.") from None
    task.sandbox = as_vm(task.sandbox, recipe)
    header = _header(task, request)  # this also gives ids to samples that have none

    # Without the parameters that are at their defaults, so that a new parameter leaves old cells as they are.
    params = {name: value for name, value in recipe.params.items() if name not in defaults or value != defaults[name]}
    logged_config = as_json(header.plan)["config"]
    given = {
        "task": task_refs.short_name(recipe.task),
        "model": recipe.model,
        # These three as the log has them, with keys redacted.
        "model_args": header.eval.model_args,
        "model_base_url": header.eval.model_base_url,
        "generate_args": {name: logged_config.get(name) for name in recipe.generate_args},
        "params": {name: value for name, value in params.items() if name not in (identity.ROW_CHOICE, KNOWN_BAD)},
        "network": recipe.network,
    }
    # Inspect calls a task's function in the task's own folder, so a relative path among its parameters starts there.
    folder = Path(inspect_private.task_run_dir(task))
    files = named_files.find([given["params"], given["model_args"]], [folder, Path.cwd()])
    given_roots = {*(file.path for file in files.values()), *(text for text in files if text[0] == "~")}
    plain_defaults = as_json({n: v for n, v in defaults.items() if _is_data(v) and n != identity.ROW_CHOICE})
    default_files = named_files.find(plain_defaults, [folder, Path.cwd()])
    left_out = named_files.texts([value for name, value in plain_defaults.items() if name not in params])
    used_defaults = {text: default_files[text] for text in left_out if text in default_files}
    files |= used_defaults
    files |= named_files.find(identity.behaviour(header, with_scorers=not grader), [folder, Path.cwd()])
    if task_refs.file_of(recipe.task):
        files |= named_files.find(recipe.task, [Path.cwd()])
    cell_identity = Identity(as_json(given), files, task_config, plain_defaults, default_files, service)

    hasher = _hasher(
        folder, given_roots, {file.path for file in used_defaults.values()}, cell_identity.respelt_defaults()
    )
    source = RowSource(task, recipe, request.limit, request.sample_ids, hasher, reader, stacks)
    rows = source.rows(source.chosen())
    if not rows:
        raise InputError(f"--limit selects none of the {len(task.dataset)} samples of {recipe.task}.")
    if task.model and isinstance(task.model.api, ScriptedAPI) and not _asks_no_model(request, recipe.task):
        task.model.api.require_solutions(row.sample for row in rows if not row.invalid)
    exporter = task.exporter if isinstance(task, GradedTask) else None
    return Cell("", cell_identity, label, recipe, task, grader, header, rows, epochs, source=source, exporter=exporter)


def _service(recipe: CellSpec, task: Task) -> str | None:
    """Hash the base URL that the workers will call, if the model has one."""
    model = task.model
    if not model or not base_urls.in_use(model):
        return None
    if model is loading.make_model(recipe):  # Inspect may have kept it from before the environment changed
        model = loading.make_model(recipe, memoize=False)
    return base_urls.digest(base_urls.in_use(model))


def _is_data(value: object) -> bool:
    """Tell whether a default is a value that could be typed as a parameter."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | Path | None)


def _hasher(folder: Path, given_roots: set[str], default_roots: set[str], respelt: dict[str, str]) -> RowHasher:
    """Make a cell's hasher from the paths that its given settings name, and those that its defaults in use name.

    `respelt` maps each given path that stands for a default to that default's path.
    """

    def roots(named: set[str]) -> list[str]:
        usual = (folder, Path(__file__).parents[2], paths.clients_cache(), Path.cwd())
        return [*sorted(named, key=len, reverse=True), *map(str, usual)]

    # A path in a row is hashed from a root, so its hash depends on whether a default file was given or left out.
    spelt_out = [{root} for root in sorted(default_roots)]
    if len(default_roots) > 1:
        spelt_out.append(default_roots)
    others = [RowHasher(folder, roots(given_roots | more)) for more in spelt_out]
    if respelt:
        others.append(RowHasher(folder, roots(given_roots - respelt.keys()), aliases=respelt))
    return RowHasher(folder, roots(given_roots), others=others)


def _header(task: Task, request: Request) -> EvalLog:
    """A log with no samples, as Inspect itself would begin it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            (log,) = inspect_ai.eval(
                copy.copy(task),
                model=task.model,
                limit=request.limit,
                sample_id=request.sample_ids,
                run_samples=False,
                log_dir=folder,
                log_format="eval",
                display="none",
                ctl_server=False,
                debug_errors=True,
            )
        except Exception as error:
            if is_our_bug(error):
                raise
            raise InputError(f"The task {task.name} cannot run: {loading.describe(error)}") from None
    return log
