"""Fill in Compose's `${VARIABLE}` syntax, from the sample and from the host variables that the user named."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import size_guard

_START = re.compile(r"\$(?:(\$)|([_A-Za-z]\w*)|\{([_A-Za-z]\w*)(\}|:?[-?+])|(\{))", re.ASCII)
MAX_NESTING = 50


def from_sample(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample's metadata as the variables that Inspect's Docker provider offers."""
    return {f"SAMPLE_METADATA_{str(key).replace(' ', '_').upper()}": value for key, value in metadata.items()}


def names_to_pass(names: Iterable[str]) -> list[str]:
    """Return the names of the host variables to pass to the sandbox: `names`, and those in VMSWEEP_PASS_ENV."""
    return [*names, *filter(None, re.split(r"[,\s]+", os.environ.get("VMSWEEP_PASS_ENV", "")))]


def from_host(names: Iterable[str] = ()) -> dict[str, str]:
    """Return the values of the host variables in `names` and in VMSWEEP_PASS_ENV. Each must be set."""
    wanted = names_to_pass(names)
    if missing := [name for name in wanted if name not in os.environ]:
        raise InputError(f"The variable {missing[0]} is to be passed to the sandbox, but is not set. Set it first.")
    return {name: os.environ[name] for name in wanted}


class Variables:
    """The variables that a compose file or a Dockerfile may use."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.blank: set[str] = set()
        """This collects the names that were used, but had neither a value nor a default."""

    def get(self, name: str) -> str | None:
        return str(self._values[name]) if name in self._values else None

    def define(self, templates: Iterable[tuple[str, str]]) -> None:
        """Add variables, given as pairs of a name and a text that may use the existing variables."""
        self._values = {**self._values, **{name: self.fill(text) for name, text in templates}}

    def fill(self, text: str, depth: int = 0) -> str:
        """Return the text with each variable replaced by its value. A value is never expanded in its turn."""
        if depth > MAX_NESTING:
            raise InputError(f"variables are nested more than {MAX_NESTING} deep")
        parts = []
        position = length = 0
        while found := _START.search(text, position):
            parts.append(text[position : found.start()])
            position = found.end()
            dollar, bare, name, operator, malformed = found.groups()
            if malformed:
                raise InputError(f"{text[found.start() :][:40]!r} is not a variable; write $$ for a plain $")
            if dollar:
                parts.append("$")
            elif bare or operator == "}":
                if (value := self.get(bare or name)) is None:
                    self.blank.add(bare or name)
                parts.append(value or "")
            else:
                end = _closing_brace(text, position)
                parts.append(self._apply_operator(name, operator, text[position:end], depth))
                position = end + 1
            length += len(parts[-1])
            if length > size_guard.MAX_CHARACTERS:
                raise InputError(f"the variables in {text[:40]!r} hold over {size_guard.MAX_CHARACTERS >> 20} MiB")
        return "".join(parts) + text[position:]

    def _apply_operator(self, name: str, operator: str, other: str, depth: int) -> str:
        """Evaluate `${name-other}`, `${name+other}` or `${name?other}`. With a colon, empty counts as unset."""
        value = self.get(name)
        present = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return self.fill(other, depth + 1) if present else ""
        if present:
            return value or ""
        if operator.endswith("?"):
            raise InputError(f"it requires the variable {name} ({other}); pass it with --pass-env {name}")
        return self.fill(other, depth + 1)


def _closing_brace(text: str, start: int) -> int:
    """Return the position of the brace that closes the one opened before `start`."""
    depth = 1
    for position in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[position], 0)
        if depth == 0:
            return position
    raise InputError(f"a variable in {text[:60]!r} has no closing brace")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string but the keys, as Compose does."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return value
