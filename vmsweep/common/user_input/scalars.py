"""Decide what an unquoted value means, where that depends on what the value is for.

`3.10` is a version for one parameter and a number for another, and YAML 1.1 reads `010` as 8 and `1e-05` as text.
The readers therefore return such a value as `UntypedScalar`, and `settled` chooses once the wanted types are known.
"""

import contextlib
import datetime
import math
import re
import types
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from vmsweep.common.errors import InputError

ScalarTypes = Set[type]
"""Such a set says which of str, int, float and bool a value may be. It is empty if that is not known."""

ANY: ScalarTypes = frozenset()
TEXT: ScalarTypes = frozenset({str})
NUMBER: ScalarTypes = frozenset({int, float})

_WHOLE = re.compile(r"[-+]?[0-9][0-9_]*")
_DECIMAL = re.compile(r"[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?")
_LIKE_A_COMMIT = re.compile(r"(?=.{7})[0-9]+e[0-9]+")
_MAX_DIGITS = 1000


@dataclass(frozen=True)
class UntypedScalar:
    """An unquoted value whose meaning depends on the type that is wanted of it."""

    text: str
    where: str = field(compare=False)
    """This names the file and line, or the flag, in which the value was typed."""
    number: int | float | None = None
    """This is the number that a person would read in the text, if there is one."""
    usual: object = None
    """The text has this meaning when the wanted type is not known. None means that the text is then ambiguous."""


def unquoted(text: str, tag: str, where: str) -> object:
    """Return the value of an unquoted scalar, to which YAML 1.1 gives the type `tag`, such as "int"."""
    if tag == "bool":
        is_true = text.lower() in ("true", "yes", "on")
        return is_true if text.lower() in ("true", "false") else UntypedScalar(text, where, usual=is_true)
    if len(text) > _MAX_DIGITS:
        return text
    if tag == "timestamp":
        with contextlib.suppress(ValueError):
            date: datetime.date = yaml.safe_load(text)
            return UntypedScalar(text, where, usual=date)
        return text
    if tag in ("int", "float") and ":" in text:
        return UntypedScalar(text, where)
    number = _parse_number(text, tag)
    if number is None:
        return text
    if str(number) == text:
        return number if tag != "str" else UntypedScalar(text, where, number, usual=number)
    if _LIKE_A_COMMIT.fullmatch(text) or (_WHOLE.fullmatch(text) and yaml.safe_load(text) != number):
        return UntypedScalar(text, where, number)
    return UntypedScalar(text, where, number, usual=number)


def _parse_number(text: str, tag: str) -> int | float | None:
    if _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    if _DECIMAL.fullmatch(text):
        number = float(text.replace("_", ""))
        return number if math.isfinite(number) else None
    if tag in ("int", "float"):
        with contextlib.suppress(ValueError):
            other: int | float = yaml.safe_load(text)  # such as 0x1F and .inf
            return other
    return None


def resolve(value: Any, wanted: ScalarTypes | Callable[[], ScalarTypes] = ANY) -> Any:
    """Return `value` as plain data, with each `UntypedScalar` in it replaced by its meaning.

    `wanted` gives the allowed types of the value, or of a list's items. If it is a function, it is called only when
    needed. A value that stays ambiguous raises `InputError`.
    """
    if isinstance(value, dict):
        return {resolve(key): resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item, wanted) for item in value]
    if not isinstance(value, UntypedScalar):
        return value
    kinds = wanted() if callable(wanted) else wanted
    if kinds == TEXT:
        return value.text
    if value.number is not None and kinds and kinds <= NUMBER:
        # Python makes a float of 1e6, but a count that is written so is a whole number.
        is_a_count = float not in kinds and re.fullmatch(r"[0-9]+[eE][0-9]+", value.text)
        return int(value.number) if is_a_count else value.number
    if value.usual is None:
        number = "a plain number" if value.number is None else value.number
        raise InputError(
            f'{value.where}: {value.text} could be a number or text. Write {number}, or "{value.text}" in quotes.'
        )
    return value.usual


def as_text(value: object) -> str:
    """Return a scalar as it was typed, such as a key that is a name."""
    if isinstance(value, bool):
        return str(value).lower()
    return value.text if isinstance(value, UntypedScalar) else str(value)


def types_of(annotation: Any) -> ScalarTypes:
    """Return the types that an annotation allows for a value, or for the items of a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {type(each) for each in arguments}
    if origin is Annotated:
        return types_of(arguments[0])
    if origin in (Union, types.UnionType, list, Sequence):
        return {kind for each in arguments for kind in types_of(each)}
    return {annotation} if annotation in (str, int, float, bool) else ANY
