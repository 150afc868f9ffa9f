"""Validate a sweep, read the files that its values name, and work out which value holds for each task.

A flag overrides a task's own value, and a task's own value overrides the sweep's.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.user_input import validation_errors
from vmsweep.driver.settings.file_texts import FileTexts
from vmsweep.driver.settings.sweep_settings import Sweep, SweepTask, TaskChoices
from vmsweep.records.settings.value_types import parse_limit, parse_tokens

Choices = TypeVar("Choices", bound=TaskChoices)
_CHOICE_NAMES = {field.name for field in dataclasses.fields(TaskChoices)}
# On the command line, `--set` takes these names beside a task's parameters. A sweep file has a key for each.
_KEY_FOR = {"model": "models", "epochs": "epochs", "limit": "limit", "generate_args": "generate_args"}


def validated(value: object, place_of: Callable[[Sequence[str | int]], str]) -> Sweep:
    """Return the value as a `Sweep`, or raise `InputError`. `place_of` says where the user typed a nested key."""
    try:
        return TypeAdapter(Sweep).validate_python(value)
    except ValidationError as error:
        # An unknown key is reported first, since it may be a missing key misspelt. Otherwise the deepest error is
        # reported, since among a union's errors that one comes from the alternative that the user meant.
        problem = max(error.errors(), key=lambda each: ("unexpected" in each["type"], len(each["loc"])))
        keys = [part for part in problem["loc"] if part not in ("SweepTask", "[key]")]
        name = ".".join(map(str, keys))
        if "unexpected" in problem["type"]:
            known = [each.name for each in dataclasses.fields(SweepTask if len(keys) > 1 else Sweep)]
            text = str(unknown("key", str(keys[-1]), known))
        elif problem["type"] == "missing":
            text = f"{name} is missing."
        elif not keys:
            text = "It must be a mapping, with a `name: value` on each line."
        else:
            text = f"{name} is wrong: {validation_errors.cause(problem)}."
        raise InputError(f"{place_of(keys)}: {text}") from None


def resolve(sweep: Sweep) -> Sweep:
    """Validate a sweep from a file or from Python, and replace each `@FILE` value by the file's text.

    Call this only once for a sweep, since a file's text may itself begin with an @.
    """
    sweep = validated(sweep, lambda keys: "In the sweep")
    if sweep.token_budget is not None:
        parse_tokens(sweep.token_budget)
    files = FileTexts()
    tasks = _listed_tasks(sweep)
    resolved_tasks = [_resolve_choices(each, [each.task], files) for each in tasks]
    sweep = _resolve_choices(sweep, [each.task for each in tasks], files)
    out = Path(os.path.expanduser(sweep.out)) if sweep.out else None
    return replace(sweep, tasks=resolved_tasks, out=out)


def _resolve_choices(choices: Choices, tasks: Sequence[str], files: FileTexts) -> Choices:
    """Check the choices of a sweep or of one task against each other, and fill in their `@FILE` values."""
    if misplaced := sorted(_KEY_FOR.keys() & {*choices.params, *choices.vary}):
        name = misplaced[0]
        raise InputError(f"{name} is not a task's parameter. Give it under the key {_KEY_FOR[name]}.", about=name)
    if repeated := sorted(choices.params.keys() & choices.vary.keys()):
        raise InputError(f"{repeated[0]} is in both params and vary. Give it once.", about=repeated[0])
    if choices.limit is not None:
        if choices.sample_ids:
            raise InputError("Give limit or sample_ids, not both.", about="sample_ids")
        parse_limit(str(choices.limit))
    axes = {name: list(values) for name, values in choices.vary.items()}
    return replace(choices, params=files.filled(choices.params, tasks), vary=files.filled(axes, tasks))


def tasks_of(sweep: Sweep) -> list[SweepTask]:
    """Return the sweep's tasks, each with the sweep's own value of whatever the task does not set."""
    return [_override(sweep, own, own.task) for own in _listed_tasks(sweep)]


def with_tasks(sweep: Sweep, tasks: Sequence[SweepTask]) -> Sweep:
    """Return the sweep with these tasks, which already hold all of their own choices."""
    return replace(sweep, tasks=tasks, **vars(TaskChoices()))


def with_flags(sweep: Sweep, flags: Mapping[str, Any]) -> Sweep:
    """Override a resolved sweep by the fields that flags have set. A flag's mapping adds to the sweep's mapping."""
    choices = TaskChoices(**{name: flags[name] for name in flags.keys() & _CHOICE_NAMES})
    changes = {name: flags[name] for name in flags.keys() - _CHOICE_NAMES}
    for name, value in changes.items():
        if isinstance(value, dict):
            changes[name] = getattr(sweep, name) | value
    return with_tasks(replace(sweep, **changes), [_override(each, choices, each.task) for each in tasks_of(sweep)])


def _listed_tasks(sweep: Sweep) -> list[SweepTask]:
    return [SweepTask(each) if isinstance(each, str) else each for each in sweep.tasks]


def _override(lower: TaskChoices, upper: TaskChoices, task: str) -> SweepTask:
    """Lay one set of choices over another.

    A parameter replaces an axis of its name, and the reverse. A limit replaces sample ids, and the reverse.
    """
    replaced = {*upper.params, *upper.vary}
    chooses_rows = upper if upper.limit is not None or upper.sample_ids else lower
    return SweepTask(
        task,
        params={name: value for name, value in lower.params.items() if name not in replaced} | upper.params,
        vary={name: values for name, values in lower.vary.items() if name not in replaced} | upper.vary,
        epochs=upper.epochs or lower.epochs,
        limit=chooses_rows.limit,
        sample_ids=chooses_rows.sample_ids,
    )
