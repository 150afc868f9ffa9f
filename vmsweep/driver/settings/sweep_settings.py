"""A sweep as its user describes it, in Python or in a file. The fields are the flags of `vmsweep run`."""

import dataclasses
import datetime
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.sizes import MAX_SLOTS
from vmsweep.common.user_input import scalars, validation_errors, yaml_files
from vmsweep.driver.settings import prices, sweep_file, typed_values
from vmsweep.driver.settings.file_texts import FileTexts
from vmsweep.driver.settings.request import Request

_STRICT_NAMES = ConfigDict(extra="forbid", revalidate_instances="always", coerce_numbers_to_str=True)
_SET_APART = {"model": "models", "epochs": "epochs", "limit": "limit", "generate_args": "generate_args"}


def limit_of(text: str) -> int | tuple[int, int] | None:
    """`10`, or `10-20` as in Inspect, counted from 1. 0 means every sample."""
    found = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text.strip())
    if found and found[2] is None:
        return int(found[1]) or None
    if found and 1 <= int(found[1]) <= int(found[2]):
        return int(found[1]) - 1, int(found[2])
    problem = f"The limit {text!r} is neither a number of samples, such as 10, nor a range, such as 10-20."
    raise InputError(problem, about="limit")


def tokens_of(value: object) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?(?:e\+?\d)?) ?([kmb]?)", str(value).strip().lower().replace("_", ""))
    count = Decimal(found[1]) * 1000 ** " kmb".index(found[2] or " ") if found else 0
    if count < 1 or count % 1:
        raise InputError(f"The token budget {value!r} is not a number such as 400000000 or 400M.", about="token_budget")
    return int(count)


def _listed(value: object) -> object:
    """As on the command line, one value needs no list, and commas make one."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _axis(value: object) -> object:
    """Read text as `--vary` does, so that `true,false` is two switches and not two words."""
    if isinstance(value, str):
        return scalars.settled(typed_values.axis(value, f"The axis {value[:40]!r}"))
    return [value] if isinstance(value, datetime.date) else _listed(value)


def _path(value: object) -> object:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str | os.PathLike | None) or "\0" in str(value):
        raise ValueError("it must be a path")
    return value


def _whole_as_text(value: object) -> str:
    """Some programs write every number of a JSON file with a point, as in 50.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


NameList = Annotated[Sequence[str], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
Axis = Annotated[Sequence[Any], Field(min_length=1), BeforeValidator(_axis)]
Limit = Annotated[int | str, BeforeValidator(_whole_as_text)]


@with_config(_STRICT_NAMES)
@dataclass(frozen=True)
class SweepTask:
    """A task with settings of its own, which come before the sweep's."""

    task: str
    params: dict[str, Any] = field(default_factory=dict, kw_only=True)
    vary: dict[str, Axis] = field(default_factory=dict, kw_only=True)
    epochs: Count | None = field(default=None, kw_only=True)
    limit: Limit | None = field(default=None, kw_only=True)
    sample_ids: NameList = field(default=(), kw_only=True)


def _as_tasks(value: object) -> object:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | dict | SweepTask) for each in listed):
        raise ValueError("each entry must be a task's name, or a mapping with the key `task`")
    return [{"task": each} if isinstance(each, str) else each for each in listed]


@with_config(_STRICT_NAMES)
@dataclass(frozen=True, kw_only=True)
class Sweep:
    """docs/guides/describing.md has each field."""

    tasks: Annotated[Sequence[SweepTask | str], Field(min_length=1), BeforeValidator(_as_tasks)]
    models: NameList = ()
    params: dict[str, Any] = field(default_factory=dict)
    vary: dict[str, Axis] = field(default_factory=dict)
    model_args: dict[str, Any] = field(default_factory=dict)
    model_base_url: str | None = None
    generate_args: dict[str, Any] = field(default_factory=dict)
    epochs: Count | None = None
    epochs_reducer: NameList = ()
    limit: Limit | None = None
    sample_ids: NameList = ()
    out: Annotated[Path | str | None, Field(union_mode="left_to_right"), BeforeValidator(_path)] = None
    slots: Annotated[Count, Field(le=MAX_SLOTS)] | None = None
    network: NameList = ()
    build_network: NameList = ()
    images: dict[str, str] = field(default_factory=dict)
    image_source: NameList = ()
    pass_env: NameList = ()
    allow_emulation: bool = False
    validate: bool = True
    max_connections: Count | None = None
    model_patience: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)] | None = None
    token_budget: Limit | None = None
    cost_budget: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)] | None = None
    model_cost_config: Annotated[Path | str | None, BeforeValidator(_path)] = None
    cluster: str | None = None
    requirements: NameList = ()
    send: NameList = ()
    send_env: NameList = ()
    keep_files: bool = True

    @staticmethod
    def load(path: Path | str) -> "Sweep":
        """Read a sweep.yaml."""
        return from_file(yaml_files.read(Path(path)))


def from_file(document: yaml_files.Document) -> Sweep:
    known = {each.name for shape in (Sweep, SweepTask) for each in dataclasses.fields(shape)}
    return _checked(sweep_file.fields(document, known), document.place)


def _checked(value: object, place: Callable[[Sequence[str | int]], str]) -> Sweep:
    try:
        return TypeAdapter(Sweep).validate_python(value)
    except ValidationError as error:
        # A misspelt name explains a missing one, and the deepest of a union's errors is of the shape that was meant.
        problem = max(error.errors(), key=lambda each: ("unexpected" in each["type"], len(each["loc"])))
        path = [part for part in problem["loc"] if part not in ("SweepTask", "[key]")]
        name = ".".join(map(str, path))
        if "unexpected" in problem["type"]:
            known = [each.name for each in dataclasses.fields(SweepTask if path[1:] else Sweep)]
            text = str(unknown("key", str(path[-1]), known))
        elif problem["type"] == "missing":
            text = f"{name} is missing."
        elif not path:
            text = "It must be a mapping, with a `name: value` on each line."
        else:
            text = f"{name} is wrong: {validation_errors.cause(problem)}."
        raise InputError(f"{place(path)}: {text}") from None


def request(sweep: Sweep) -> Request:
    sweep = _checked(sweep, lambda path: "In the sweep")
    tasks = [SweepTask(each) if isinstance(each, str) else each for each in sweep.tasks]
    costs = prices.read(sweep.model_cost_config) if sweep.model_cost_config else {}
    if sweep.cost_budget is not None:
        prices.require_per_million(costs)
    files = FileTexts()
    return Request(
        task=[{"task": each.task} | _choices(each, [each.task], files) for each in tasks],
        models=list(sweep.models),
        model_args=sweep.model_args,
        model_base_url=sweep.model_base_url,
        generate_args=sweep.generate_args,
        epochs_reducer=list(sweep.epochs_reducer) or None,
        out=Path(os.path.expanduser(sweep.out)) if sweep.out else None,
        slots=sweep.slots,
        network=",".join(sweep.network) or None,
        build_network=",".join(sweep.build_network) or None,
        pass_env=list(sweep.pass_env),
        images=[f"{name}={other}" for name, other in sweep.images.items()],
        image_source=",".join(sweep.image_source) or None,
        allow_emulation=sweep.allow_emulation,
        validate=sweep.validate,
        max_connections=sweep.max_connections,
        model_patience=sweep.model_patience,
        token_budget=None if sweep.token_budget is None else tokens_of(sweep.token_budget),
        cost_budget=sweep.cost_budget,
        prices=costs,
        prices_file=str(sweep.model_cost_config) if sweep.model_cost_config else None,
        cluster=sweep.cluster,
        requirements=list(sweep.requirements),
        send=list(sweep.send),
        send_env=list(sweep.send_env),
        keep_files=sweep.keep_files,
        **_choices(sweep, [each.task for each in tasks], files),
    )


def _choices(given: Sweep | SweepTask, tasks: Sequence[str], files: FileTexts) -> dict[str, Any]:
    """The fields that a task may have its own values of, as far as they are given."""
    for name in _SET_APART.keys() & {*given.params, *given.vary}:
        raise InputError(f"{name} is not a task's parameter. Give it under the key {_SET_APART[name]}.", about=name)
    for name in given.params.keys() & given.vary.keys():
        raise InputError(f"{name} is in both params and vary. Give it once.", about=name)
    if given.limit is not None and given.sample_ids:
        raise InputError("Give limit or sample_ids, not both.", about="sample_ids")
    found: dict[str, Any] = {
        "params": files.filled(given.params, tasks),
        "axes": files.filled({name: list(each) for name, each in given.vary.items()}, tasks),
    }
    found |= {"epochs": given.epochs} if given.epochs else {}
    found |= {"sample_ids": list(given.sample_ids)} if given.sample_ids else {}
    return found | ({} if given.limit is None else {"limit": limit_of(str(given.limit))})
