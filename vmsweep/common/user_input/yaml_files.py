"""Read a YAML or JSON file that a user wrote, and find the line that an error is about."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, size_guard, yaml_syntax

MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Document:
    """A file's parsed value, with the means to find the line on which any part of the value was written."""

    path: Path
    value: Any
    _root: Callable[[], yaml.Node | None]
    """This returns the file's YAML nodes, which know their lines. For JSON they are parsed only when needed."""
    _entries: dict[yaml.Node, dict[str, tuple[yaml.Node, yaml.Node]]] = field(default_factory=dict)
    """For each mapping that has been searched, this caches the nodes of its keys and values by the key's text."""

    def place(self, keys: Sequence[str | int]) -> str:
        """Name the line of the value at these keys, or at as many of the keys as the file has."""
        found, _ = self._find(keys)
        return _line(self.path, found.start_mark.line + 1) if found else str(self.path)

    def is_blank(self, keys: Sequence[str | int]) -> bool:
        """Tell whether nothing at all was written as the value at these keys, not even `null`."""
        _, node = self._find(keys)
        return isinstance(node, yaml.ScalarNode) and node.value == ""

    def _find(self, keys: Sequence[str | int]) -> tuple[yaml.Node | None, yaml.Node | None]:
        """Return the nodes of the last key that the file has, and of that key's value."""
        node, found = self._root(), None
        for key in keys:
            if isinstance(node, yaml.MappingNode):
                if node not in self._entries:
                    named = (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode))
                    self._entries[node] = {pair[0].value: pair for pair in named}
                found, node = self._entries[node].get(str(key), (found, node))
            elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
                found = node = node.value[key]
        return found, node

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the line before an error that is about one of the file's names or values."""
        try:
            yield
        except InputError as error:
            if not error.about:
                raise
            for _, node in yaml_syntax.walk(self._root()):
                text = node.value if isinstance(node, yaml.ScalarNode) else ""
                if error.about in (text, text.rpartition("@")[2], *map(str.strip, text.split(","))):
                    raise InputError(f"{_line(self.path, node.start_mark.line + 1)}: {error}") from None
            raise


def read(path: Path, as_written: bool = False) -> Document:
    """Read a file as JSON if its name ends in .json, and as YAML otherwise.

    With `as_written`, every scalar but null is text. Otherwise the value may hold `scalars.UntypedScalar` objects.
    """
    text = read_text(path)
    if path.suffix.lower() == ".json":
        return _read_json(path, text, as_written)
    try:
        value, root = yaml_syntax.parse(text, str(path), functools.partial(_line, path), as_written=as_written)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = yaml_syntax.syntax_advice(text, line, str(error.problem))
        raise InputError(f"{_line(path, line)} is not valid YAML: {error.problem}. {advice}") from None
    except yaml.reader.ReaderError as error:
        where = _line(path, text.count("\n", 0, error.position) + 1)
        raise InputError(f"{where} has the control character U+{error.character:04X}. Remove it.") from None
    return Document(path, value, lambda: root)


def read_text(path: Path) -> str:
    """Read a file of up to 1 MiB in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        where = _line(path, data.count(b"\n", 0, error.start) + 1)
        raise InputError(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None


def _read_json(path: Path, text: str, as_written: bool) -> Document:
    outline = functools.cache(lambda: yaml_syntax.outline(text))

    def mapping_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(f"{_line_of_repeat(path, outline(), key)}: {key} is given twice. Remove one.")
            found[key] = value
        return found

    def untyped_float(typed: str) -> object:
        return scalars.UntypedScalar(typed, str(path), float(typed), usual=float(typed))

    def refuse_constant(name: str) -> None:
        raise InputError(f"{name} is not a number that JSON allows.", about=name)

    try:
        with Document(path, None, outline).blamed():
            value = json.loads(
                text,
                object_pairs_hook=mapping_without_repeats,
                parse_float=untyped_float,
                parse_constant=refuse_constant,
            )
        size_guard.SizeGuard(str(path)).add(value)
        json.dumps(value, ensure_ascii=False, default=str).encode()  # This fails on a lone surrogate.
    except json.JSONDecodeError as error:
        advice = ""
        if text.startswith("```"):
            advice = " Remove the lines of ``` around the text."
        elif re.match(r"[/#]|,?\s*[]}]", text[error.pos :]):
            advice = " JSON allows no comments, and no comma before a closing bracket."
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(f"{_line(path, error.lineno)} is not valid JSON: {problem}.{advice}") from None
    except RecursionError:
        raise size_guard.too_deep(str(path)) from None
    except UnicodeError:
        raise InputError(f"{path} has a \\u escape that is only half of a character. Type the character.") from None
    except ValueError:
        raise InputError(f"{path} has a number with too many digits. Put it in quotes.") from None
    return Document(path, _all_text(value) if as_written else value, outline)


def _line_of_repeat(path: Path, root: yaml.Node | None, key: str) -> str:
    """Name the line on which a mapping gives `key` for the second time."""
    for _, node in yaml_syntax.walk(root):
        if isinstance(node, yaml.MappingNode):
            lines = [name.start_mark.line + 1 for name, _ in node.value if name.value == key]
            if len(lines) > 1:
                return _line(path, lines[1])
    return str(path)


def _all_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _all_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_all_text(item) for item in value]
    return None if value is None else scalars.as_text(value)


def _line(path: Path, number: int) -> str:
    return f"{path}, line {number}"
