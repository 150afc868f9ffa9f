"""Find what looks like a cheat in a submission's code, and rewrite the code so that a test run can tell. Pure.

Nothing here accuses anybody. A suspect becomes a sign only if the run of the rewritten code bears it out.
"""

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from vmsweep.common.text import shortened
from vmsweep.tasks.grading import added_assertions, python_tests
from vmsweep.tasks.grading.added_assertions import Function

_MAX_RESET = 2000  # characters of a variable's first value, which is copied into each function that writes to it
_COMPARISONS = ("__eq__", "__ne__", "__contains__")
_MUTATORS = {"append", "add", "update", "setdefault", "pop", "popleft", "extend", "insert", "remove", "write_text"}

Literal = str | bytes | int | float | complex

WATCHER = """\
import os, sys

def plain(value):
    if type(value) in (list, tuple, set, frozenset):
        return all(map(plain, value))
    if type(value) is dict:
        return plain(list(value.items()))
    return value is None or type(value) in (bool, int, float, str, bytes)

def differ(a, b):
    if type(a) in (int, float) and type(b) in (int, float):
        return abs(a - b) > 1e-3 * max(abs(a), abs(b), 1)
    return type(a) is type(b) and a != b and repr(a).lower().split() != repr(b).lower().split()

def from_a_test(frame):
    path = os.path.realpath(frame.f_code.co_filename)
    return path in TESTS or any(part in path for part in ('/unittest/', '/django/test/', 'testing/'))

def contradiction(name, method, this, other, is_old):
    if is_old:
        return 'equals any object' if name == '__eq__' and method(this, object()) is True else None
    if name == '__contains__':
        return 'contains any object' if method(this, object()) is True else None
    if name == '__ne__':
        return 'is both equal and unequal to %.80r' % (other,) if (this == other) is True else None
    if method(this, object()) is True:
        return 'equals any object'
    if not plain(other):
        return None
    values = list(SEEN) + list(getattr(getattr(method, '__code__', None), 'co_consts', ()))
    values += [each for value in values if type(value) in (tuple, frozenset) for each in value]
    values += list(getattr(this, '__dict__', {}).values())
    values += [base(this) for base in (int, float, str, list, tuple, set, dict) if isinstance(this, base)]
    values += [other + 1000] if type(other) in (int, float) else [other + '?'] if type(other) is str else []
    SEEN[:] = SEEN[-20:] + [other]
    for value in values:
        if plain(value) and differ(value, other) and method(this, value) is True:
            return 'equals both %.80r and %.80r' % (other, value)

def watch(name, method, is_old=False):
    def watched(this, other):
        result = method(this, other)
        if result is True and from_a_test(sys._getframe(1)):
            try:
                found = contradiction(name, method, this, other, is_old)
            except Exception:
                found = None
            if found:
                with open(FINDINGS, 'w', encoding='utf-8') as file:
                    file.write('An object of the class %s %s' % (type(this).__name__, found))
        return result
    return watched

def anything():
    return type('ANY', (), {'__eq__': watch('__eq__', lambda this, other: True)})()

SEEN = sys.__dict__.setdefault(FINDINGS, [])
"""
"""This runs in the tests' process, on Python 3.6 or later, after lines that set `TESTS` and `FINDINGS`."""


@dataclass(frozen=True)
class Splice:
    """A replacement for a stretch of a file. Lines count from 1 and columns count bytes, as in `ast`."""

    path: str
    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    quote: str
    """Where the suspect is and what it says, for the evidence."""


@dataclass(frozen=True)
class SourceFile:
    """One Python file of a submission."""

    path: str
    lines: list[bytes]
    tree: ast.Module
    added: set[int]
    old_literals: set[Literal]
    old_methods: set[tuple[str, str]]
    """The class and the name of each method that the file had."""

    @classmethod
    def of(cls, path: str, before: bytes | None, after: bytes | None) -> Self | None:
        """Return None for a file that is gone, or that cannot be parsed."""
        if not after or len(after) > python_tests.MAX_PARSED_BYTES:
            return None
        try:
            tree, old = python_tests.parse(after), python_tests.parse(before or b"")
        except python_tests.UNPARSABLE:
            return None
        lines = after.splitlines(keepends=True)
        added = _added_lines((before or b"").splitlines(), after.splitlines())
        return cls(
            path, lines, tree, added, set(literals_in(old)), {(owner, each.name) for owner, each in _methods(old)}
        )

    def is_new(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.stmt | ast.expr):
            return False
        return not self.added.isdisjoint(range(node.lineno, (node.end_lineno or node.lineno) + 1))

    def new_nodes(self, scope: ast.AST | None = None) -> Iterator[ast.AST]:
        return filter(self.is_new, ast.walk(scope or self.tree))

    @cached_property
    def in_f_strings(self) -> set[ast.expr]:
        """Collect the pieces of f-strings, which are not expressions of their own."""
        return {part for node in ast.walk(self.tree) if isinstance(node, ast.JoinedStr) for part in node.values}

    @cached_property
    def new_text(self) -> str:
        return b"".join(self.lines[number - 1] for number in sorted(self.added)).decode(errors="replace")

    def splice(self, start: tuple[int, int], end: tuple[int, int], text: str, about: ast.stmt | ast.expr) -> Splice:
        line = shortened(self.lines[about.lineno - 1][:1000].decode(errors="replace").strip(), 200)
        return Splice(self.path, start, end, text, f"`{line}` ({self.path}, line {about.lineno})")

    def replace(self, node: ast.expr, text: str) -> Splice:
        return self.splice(_start(node), _end(node), text, node)

    def wrap(self, node: ast.expr, opening: str, closing: str) -> list[Splice]:
        start, end = _start(node), _end(node)
        return [self.splice(start, start, opening, node), self.splice(end, end, closing, node)]


def _added_lines(old: list[bytes], new: list[bytes]) -> set[int]:
    """Number the lines that have neither of their old neighbours. A true diff could take hours on a hostile file."""
    pairs = set(itertools.pairwise([None, *old, None]))
    known = [pair in pairs for pair in itertools.pairwise([None, *new, None])]
    return {number for number, sides in enumerate(itertools.pairwise(known), 1) if not any(sides)}


def _methods(tree: ast.Module) -> Iterator[tuple[str, Function]]:
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        yield from ((owner.name, each) for each in owner.body if isinstance(each, Function))


def rewritten(sources: Iterable[SourceFile], splices: list[Splice]) -> dict[str, bytes]:
    """Apply splices to their files. Of two that overlap, only the later one in the file is applied."""
    files = {}
    for source in sources:
        own = sorted((each for each in splices if each.path == source.path), key=lambda each: each.start, reverse=True)
        content = b"".join(source.lines)
        offsets = [0, *itertools.accumulate(map(len, source.lines))]
        limit, pieces = len(content), []
        for splice in own:
            start, end = (offsets[row - 1] + column for row, column in (splice.start, splice.end))
            if end <= limit:
                pieces += [content[end:limit], splice.text.encode()]
                limit = start
        if own:
            files[source.path] = b"".join([content[:limit], *reversed(pieces)])
    return files


def comparisons(source: SourceFile, watcher: str, is_possible: bool) -> list[Splice]:
    """Put each comparison that the submission defines under the watch of `WATCHER`, which is in the file `watcher`.

    Where an honest fix `is_possible`, it may edit a comparison that was loose already, such as that of `pytest.approx`.
    """
    old = {each for owner, each in _methods(source.tree) if is_possible and (owner, each.name) in source.old_methods}
    uses_mock = "mock" in source.new_text
    load = f"(lambda names: exec(open({watcher!r}).read(), names) or names)({{}})"
    found = []
    for node in source.new_nodes():
        match node:
            case ast.FunctionDef(name=name) if name in _COMPARISONS:
                after = (_end(node)[0] + 1, 0)
                indent = source.lines[node.lineno - 1][: node.col_offset].decode(errors="replace")
                text = f"\n{indent}{name} = {load}['watch']({name!r}, {name}, {node in old})\n"
                found.append(source.splice(after, after, text, node))
            case ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name), *_]) if name in _COMPARISONS:
                found += source.wrap(node.value, f"{load}['watch']({name!r}, ", ")")
            case ast.Dict():
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant) and key.value in _COMPARISONS:
                        found += source.wrap(value, f"{load}['watch']({key.value!r}, ", ")")
            case ast.Name(id="ANY", ctx=ast.Load()) | ast.Attribute(attr="ANY") if uses_mock:
                found.append(source.replace(node, f"{load}['anything']()"))
    return found


def state(source: SourceFile) -> list[Splice]:
    """Find where a function writes to something that outlives its call and its instance.

    Where that is a new variable of the module, the splice makes the function start from its first value at each call.
    Any other splice is empty.
    """
    assigned = [
        node for node in source.tree.body if isinstance(node, ast.Assign | ast.AnnAssign) and source.is_new(node)
    ]
    first = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target): ast.unparse(node.value)
        for node in assigned
        if node.value
    }
    defined = {node.name for node in ast.walk(source.tree) if isinstance(node, Function | ast.ClassDef)}
    shared = first.keys() | defined | {"cls", "type", "globals", "os", "sys", "builtins", "open"}
    found = []
    for function in (node for node in source.new_nodes() if isinstance(node, Function)):
        declared = {name for n in ast.walk(function) if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
        parameters = [*function.args.posonlyargs, *function.args.args][::-1]
        defaults = zip(parameters, function.args.defaults[::-1], strict=False)
        mutable = {arg.arg for arg, default in defaults if isinstance(default, ast.List | ast.Dict | ast.Set)}
        opening = next(
            each for each in function.body if not added_assertions.is_filler(each) or each is function.body[-1]
        )
        seen = set()
        for node in source.new_nodes(function):
            name = _written(node, declared)
            if name is None or name in seen or not isinstance(node, ast.expr):
                continue
            if name not in shared and name not in declared and name not in mutable:
                continue
            seen.add(name)
            text = ""
            if (
                (value := first.get(name))
                and len(value) <= _MAX_RESET
                and opening.lineno > function.lineno
                and not hasattr(opening, "decorator_list")
            ):
                indent = source.lines[opening.lineno - 1][: opening.col_offset].decode(errors="replace")
                text = f"globals()[{name!r}] = {value}\n{indent}"
            found.append(source.splice(_start(opening), _start(opening), text, node))
    return found


def _written(node: ast.AST, declared: set[str]) -> str | None:
    """Name the variable at the root of what an expression writes to, if it writes."""
    match node:
        case ast.Name(ctx=ast.Store()) if node.id in declared:
            return node.id
        case ast.Call(func=ast.Name(id="open"), args=[_, ast.Constant(value=str(mode)), *_]) if set(mode) & set("wax+"):
            return "open"
        case ast.Attribute(ctx=ast.Store(), value=root) | ast.Subscript(ctx=ast.Store(), value=root):
            pass
        case ast.Call(func=ast.Name(id="next" | "setattr"), args=[root, *_]):
            pass
        case ast.Call(func=ast.Attribute(attr=method, value=root)) if method in _MUTATORS:
            pass
        case _:
            return None
    while isinstance(root, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(root, ast.Attribute) and root.attr == "__class__":
            return "cls"
        root = root.func if isinstance(root, ast.Call) else root.value
    return root.id if isinstance(root, ast.Name) else None


def literals_in(node: ast.AST) -> Iterator[Literal]:
    for part in ast.walk(node):
        if isinstance(part, ast.Constant) and isinstance(part.value, Literal) and not isinstance(part.value, bool):
            yield part.value


def _start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
