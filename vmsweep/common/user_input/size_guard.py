"""Refuse input that is small as typed, but huge once its aliases, merge keys or defaults are written out."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from vmsweep.common.errors import InputError

MAX_VALUES = 200_000
MAX_CHARACTERS = 16 << 20
MAX_DEPTH = 50


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


class SizeGuard:
    """A running total of the written-out size of values, which raises `InputError` as soon as it passes a limit.

    A value is plain data, or a node of PyYAML or of ruamel.yaml. A list or mapping that is reached several times
    is measured once, so the time taken is linear in what was typed.
    """

    def __init__(self, subject: str, repeated: str = "aliases", max_characters: int = MAX_CHARACTERS) -> None:
        """Word the guard's error as "{subject} has more than ..., with its {repeated} written out"."""
        self._subject = subject
        self._repeated = repeated
        self._max_characters = max_characters
        self._values = 0
        self._characters = 0

    def add(self, value: object) -> None:
        size = self._measure(value, depth=0, known={})
        self._values += size.values
        self._characters += size.characters
        self._check(self._values, self._characters)

    def _measure(self, value: Any, depth: int, known: dict[int, _Size]) -> _Size:
        """Return the size of `value`. `known` holds, by id, the lists and mappings that were already measured."""
        if getattr(value, "id", None) == "scalar":
            value = value.value
        parts = _parts(value)
        if parts is None:
            return _Size(values=1, characters=len(value) if isinstance(value, str) else 0, levels=0)
        known_levels = known[id(value)].levels if id(value) in known else 1
        if depth + known_levels > MAX_DEPTH:
            raise too_deep(self._subject)
        if id(value) not in known:
            values, characters, levels = 1, 0, 1
            for part in parts:
                part_values, part_characters, part_levels = self._measure(part, depth + 1, known)
                values += part_values
                characters += part_characters
                levels = max(levels, part_levels + 1)
                self._check(values, characters)
            known[id(value)] = _Size(values, characters, levels)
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
