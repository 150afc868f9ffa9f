"""Turn what a user typed for a parameter or a setting into the value that was meant."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from inspect_ai.model import GenerateConfig

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, yaml_syntax
from vmsweep.driver.settings.task_signatures import TaskSignatures

_QUOTED_CHARACTERS = 40


def axis(text: str, where: str) -> list[Any]:
    """Parse `a,b`. Each value is YAML, so one may be quoted, or be a list or a mapping."""
    try:
        values, _ = yaml_syntax.parse(f"[{text}]", where, lambda line: where, is_flag="\n" not in text)
    except yaml.YAMLError:
        values = None
    if not values or not isinstance(values, list):
        cause = " YAML takes # for a comment." if "#" in text else ""
        raise InputError(f"{where} is not a list of values.{cause} Write a,b and put any odd value in quotes.")
    return values


def parameters(given: Mapping[Any, Any], tasks: Sequence[str], signatures: TaskSignatures) -> dict[str, Any]:
    """Give each parameter's value, or each axis's values, the type that the tasks declare for it."""
    named = {scalars.as_text(name): value for name, value in given.items()}
    typed = {}
    for name, value in named.items():
        # The types are looked up only if a value needs them, since that means reading the tasks' source.
        wanted_types = functools.cache(functools.partial(signatures.types_of, tasks, name))
        typed[name] = scalars.resolve(value, wanted_types)
    return typed


def generate_args(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Give each generation setting the type that Inspect declares for it."""
    types = {name: scalars.types_of(field.annotation) for name, field in GenerateConfig.model_fields.items()}
    named = {scalars.as_text(name): value for name, value in given.items()}
    return {name: scalars.resolve(value, types.get(name, scalars.ANY)) for name, value in named.items()}


def untyped_axis(text: str) -> Any:
    """Parse `a,b` for a parameter whose type is not known."""
    return scalars.resolve(axis(text, f"The axis {text[:_QUOTED_CHARACTERS]!r}"))
