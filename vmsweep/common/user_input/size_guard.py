"""Refuse input that is small as typed, but huge once its aliases, merge keys or defaults are written out."""

import itertools
from collections.abc import Iterable
from typing import Any

from vmsweep.common.errors import InputError

MAX_VALUES = 200_000
MAX_CHARACTERS = 16 << 20
MAX_DEPTH = 50


class SizeGuard:
    """Adds up the written-out size of values, and raises `InputError` as soon as the total passes a limit.

    A value is plain data, or a node of PyYAML or of ruamel.yaml. A list or mapping that is reached several times
    is measured once, so the time taken is linear in what was typed.
    """

    def __init__(self, subject: str, repeated: str = "aliases", max_characters: int = MAX_CHARACTERS) -> None:
        """`subject` and `repeated` go into the error: "SUBJECT has more than ..., with its REPEATED written out"."""
        self._subject, self._repeated, self._max_characters = subject, repeated, max_characters
        self._values = self._characters = 0

    def add(self, value: object) -> None:
        values, characters, _ = self._measure(value, 0, {})
        self._values += values
        self._characters += characters
        self._check(self._values, self._characters)

    def _measure(self, value: Any, depth: int, known: dict[int, tuple[int, int, int]]) -> tuple[int, int, int]:
        """Return how many values and characters `value` holds, and how many levels it has."""
        if getattr(value, "id", None) == "scalar":
            value = value.value
        parts = _parts(value)
        if parts is None:
            return 1, len(value) if isinstance(value, str) else 0, 0
        if depth + known.get(id(value), (0, 0, 1))[2] > MAX_DEPTH:
            raise too_deep(self._subject)
        if id(value) not in known:
            values, characters, levels = 1, 0, 1
            for part in parts:
                part_values, part_characters, part_levels = self._measure(part, depth + 1, known)
                values += part_values
                characters += part_characters
                levels = max(levels, part_levels + 1)
                self._check(values, characters)
            known[id(value)] = values, characters, levels
        return known[id(value)]

    def _check(self, values: int, characters: int) -> None:
        if values > MAX_VALUES:
            amount = f"{MAX_VALUES:,} values"
        elif characters > self._max_characters:
            amount = f"{self._max_characters >> 20} MiB of text"
        else:
            return
        raise InputError(
            f"{self._subject} has more than {amount}, with its {self._repeated} written out. Make it smaller."
        )


def too_deep(subject: str) -> InputError:
    return InputError(f"{subject} is nested too deeply: it nests more than {MAX_DEPTH} deep, or contains itself.")


def _parts(value: Any) -> Iterable[object] | None:
    """Return the items of a list, or the keys and values of a mapping. Anything else has no parts."""
    if isinstance(value, dict):
        return itertools.chain(value, value.values())
    if isinstance(value, list):
        return value
    kind = getattr(value, "id", None)
    if kind == "mapping":
        return itertools.chain.from_iterable(value.value)
    return iter(value.value) if kind == "sequence" else None
