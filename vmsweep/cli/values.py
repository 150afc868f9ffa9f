"""Read the values of flags."""

from collections.abc import Iterable
from typing import Any

import yaml

from vmsweep.records.errors import InputError
from vmsweep.workers import inspect_private


def assignments(flag: str, words: Iterable[str]) -> list[tuple[str, Any]]:
    """`name=value` as Inspect reads it: the value is YAML, and unquoted commas make a list."""
    found = []
    for word in words:
        name, text = _split(flag, word, "NAME=VALUE")
        try:
            value = inspect_private.parse_cli_args([f"value={text}"], preserve_quoted_commas=True)["value"]
        except (yaml.YAMLError, RecursionError):
            raise InputError(
                f"{flag} {word}: the value is not valid YAML. To pass it as text, write {name}='\"...\"'."
            ) from None
        found.append((name, value))
    return found


def axis(word: str) -> tuple[str, list[Any]]:
    """`name=a,b`. Each value is YAML, so one may be quoted, or be a list or a mapping."""
    name, text = _split("--vary", word, "NAME=A,B")
    try:
        values = yaml.safe_load(f"[{text}]")
    except (yaml.YAMLError, RecursionError):
        values = None
    if not values or not isinstance(values, list):
        raise InputError(f"--vary {word} is not a list of values. Write {name}=a,b and quote any odd value.")
    return name, values


def _split(flag: str, word: str, form: str) -> tuple[str, str]:
    name, equals, text = word.partition("=")
    if not equals or not name.strip():
        raise InputError(f"{flag} {word} must have the form {flag} {form}.")
    return name.strip().replace("-", "_"), text
