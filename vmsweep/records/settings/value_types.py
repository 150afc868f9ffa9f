"""Define the types of the settings' values. Each accepts the loose ways in which people type such a value."""

import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from vmsweep.common.errors import InputError

STRICT_KEYS = ConfigDict(extra="forbid", revalidate_instances="always", coerce_numbers_to_str=True)
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def comma_list(texts: str | Sequence[str]) -> list[str]:
    """Split a text, or each of several, at its commas. Blank parts are dropped."""
    joined = texts if isinstance(texts, str) else ",".join(texts)
    return [part.strip() for part in joined.split(",") if part.strip()]


def words_with_blanks(text: str) -> list[str]:
    """Split a text at its commas, and keep the blank parts, so that the setting's own parser can refuse them."""
    return [part.strip() for part in text.split(",")]


def image_pairs(texts: Sequence[str]) -> dict[str, str]:
    """Turn the values of `--image NAME=OTHER` into a mapping."""
    pairs = {}
    for text in texts:
        name, _, other = text.partition("=")
        if not name.strip() or not other.strip():
            raise InputError(f"--image {text} must have the form --image NAME=OTHER.")
        pairs[name] = other
    return pairs


def limit_pairs(texts: Sequence[str]) -> dict[str, str]:
    """Turn the values of `--vm-limit NAME=VALUE`, each of which may hold several, into a mapping."""
    pairs = {}
    for text in comma_list(texts):
        name, _, value = (part.strip() for part in text.partition("="))
        if not value:
            raise InputError(f"The VM's limit {text!r} must have the form NAME=VALUE, such as memory=16g.")
        pairs[name] = value
    return pairs


def parse_limit(text: str) -> int | tuple[int, int] | None:
    """Read a limit as Inspect takes it: `10` is a count, and `10-20` is a range counted from 1. `0` is no limit."""
    found = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text.strip())
    if found and found[2] is None:
        return int(found[1]) or None
    if found and 1 <= int(found[1]) <= int(found[2]):
        return int(found[1]) - 1, int(found[2])
    problem = f"The limit {text!r} is neither a number of samples, such as 10, nor a range, such as 10-20."
    raise InputError(problem, about="limit")


def parse_tokens(value: object) -> int:
    """Read a number of tokens, such as `400000000`, `4e8` or `400M`."""
    text = str(value).strip().lower().replace("_", "")
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?(?:e\+?\d)?) ?([kmb]?)", text)
    count = Decimal(found[1]) * _MULTIPLIERS[found[2]] if found else 0
    if count < 1 or count % 1:
        raise InputError(f"The token budget {value!r} is not a number such as 400000000 or 400M.", about="token_budget")
    return int(count)


def joined(words: Sequence[str]) -> str | None:
    """Return a list setting as the text that its flag takes, or None if the setting was not given."""
    return ",".join(words) if words else None


def as_list(value: object) -> object:
    """Make a list of a single value, or of a text with commas, as the command line does."""
    if isinstance(value, str):
        return comma_list(value)
    return [value] if isinstance(value, int | float) else value


def _as_path(value: object) -> object:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str | os.PathLike | None) or "\0" in str(value):
        raise ValueError("it must be a path")
    return value


def _whole_number_as_text(value: object) -> str:
    """Drop the point from a number such as 50.0, since some programs write every number of a JSON file so."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _refuse_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


NameList = Annotated[Sequence[str], BeforeValidator(as_list, json_schema_input_type=list[str | float] | str | float)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_switch)]
Amount = Annotated[float, Field(gt=0, le=10**12, allow_inf_nan=False), BeforeValidator(_refuse_switch)]
CountOrText = Annotated[int | str, BeforeValidator(_whole_number_as_text)]
OptionalPath = Annotated[Path | str | None, Field(union_mode="left_to_right"), BeforeValidator(_as_path)]
