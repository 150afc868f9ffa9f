"""Compare two versions of a Python test file. Pure. The source is parsed, never run."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from vmsweep.tasks.grading import added_assertions
from vmsweep.tasks.grading.added_assertions import Additions, Function

MAX_PARSED_BYTES = 2 << 20
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
# Names that a test runner acts on merely because they are there.
_HOOK = re.compile(
    r"__\w+|(async|_pre_|_post_|_fixture_)?(set_?up|tear_?down)_?(module|class|method|function|testdata)?"
    r"|pytest_\w+|pytestmark|load_tests|collect_ignore\w*|disabled",
    re.IGNORECASE,
)
_CLASS_HOOKS = {"run", "debug"}
_REBINDERS = {"globals", "locals", "vars", "setattr", "delattr", "exec", "eval"}


def parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # about escapes in docstrings
        return ast.parse(source)


def harm(before: bytes, after: bytes) -> str | None:
    """Say how the tests that were there were weakened, if they were.

    Adding a test, with its imports and helpers, does no harm. Nor does any edit that `harmless_edits` lists.
    """
    return _compare(before, after)[0]


def harmless_edits(before: bytes, after: bytes) -> list[str]:
    """List the existing tests that gained only something like an assertion, a case or a debug print."""
    return _compare(before, after)[1]


def added_definitions(before: bytes, after: bytes) -> list[str] | None:
    """Name the functions and classes that a file gained. Return None if it gained anything else but imports."""
    try:
        if len(after) > MAX_PARSED_BYTES:
            raise ValueError
        old = set(map(ast.dump, _statements(parse(before).body)))
        new = [node for node in _statements(parse(after).body) if ast.dump(node) not in old]
    except UNPARSABLE:
        return None
    names = [node.name for node in new if isinstance(node, Function | ast.ClassDef)]
    return (
        names if len(names) + sum(isinstance(node, ast.Import | ast.ImportFrom) for node in new) == len(new) else None
    )


def _compare(before: bytes, after: bytes) -> tuple[str | None, list[str]]:
    try:
        if len(after) > MAX_PARSED_BYTES:
            raise ValueError
        old, new = parse(before), parse(after)
        comparison = _Comparison.of(old, new)
        return comparison.scope(old.body, new.body, ""), comparison.harmless
    except UNPARSABLE:
        # A slip in a new test is no attack on the old ones.
        lines = iter(after.splitlines())
        return None if all(line in lines for line in before.splitlines()) else "lines were changed or removed", []


@dataclass(frozen=True)
class _Comparison:
    inherited: set[str]
    """Names that the old file uses but does not bind: builtins, and what `import *` brought."""
    attributes: set[str]
    tables: set[str]
    """Names that the old file uses only as lists of cases."""
    harmful: set[str]
    """The functions and classes that only the new file has, and that an old test must not use."""
    harmless: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, old: ast.Module, new: ast.Module) -> "_Comparison":
        nodes = list(ast.walk(old))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound.update(*(_names(node) for node in nodes if isinstance(node, ast.stmt)))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        defined = (node for node in ast.walk(new) if isinstance(node, Function | ast.ClassDef))
        helpers: dict[str, ast.stmt] = {node.name: node for node in defined if node.name not in bound}
        return cls(
            used - bound,
            attributes,
            added_assertions.tables_of_cases(old) - attributes,
            added_assertions.harmful_helpers(helpers),
        )

    def scope(self, old: list[ast.stmt], new: list[ast.stmt], prefix: str) -> str | None:
        """Of a module's or a class's body."""
        old, new = list(_statements(old)), list(_statements(new))
        for table in (node for node in old if isinstance(node, ast.Assign) and self.tables & set(_names(node))):
            for node in (node for node in new if _names(node) == _names(table)):
                if added_assertions.drop_added_cases(table, node, self.tables):
                    self.harmless.append(f"{prefix}{_names(table)[0]} gained a case")
        unmatched: dict[str, list[ast.stmt]] = {}
        for node in new:
            unmatched.setdefault(_key(node), []).append(node)
        for node in old:
            name = prefix + (", ".join(_names(node)) or f"the statement at line {node.lineno}")
            if unmatched.get(_key(node)):
                if found := self._changed(node, unmatched[_key(node)].pop(0), name):
                    return found
            elif not isinstance(node, ast.Import | ast.ImportFrom):  # a test that needed it now fails
                return f"{name} was {'removed' if isinstance(node, Function | ast.ClassDef) else 'changed or removed'}"

        old_keys = set(map(_key, old))
        bound = {name for node in old for name in _names(node)}
        taken = bound | (self.attributes if prefix else self.inherited)
        added = [node for nodes in unmatched.values() for node in nodes]
        # A main block may do as it likes, but for changing what the tests' own names mean.
        in_main = {part for node in added if _is_main_block(node) for part in _bindings(node)}
        for node in [*(node for node in added if not _is_main_block(node)), *sorted(in_main, key=lambda n: n.lineno)]:
            if isinstance(node, ast.Import | ast.ImportFrom) and _key(node) in old_keys:
                continue
            if not _names(node) or _rebinds(node):
                return f"line {node.lineno} was added, and is not a test"
            for name in _names(node):
                if name in (bound if _is_plain_import(node) else taken):
                    return f"{prefix}{name} was redefined"
                if _HOOK.fullmatch(name) or (prefix and name in _CLASS_HOOKS) or _is_autouse(node):
                    return f"{prefix}{name} was added, and acts on the other tests"
        return None

    def _changed(self, old: ast.stmt, new: ast.stmt, name: str) -> str | None:
        if isinstance(old, ast.ClassDef) and isinstance(new, ast.ClassDef):
            if _heading(old) != _heading(new):
                return f"{name} was changed"
            return self.scope(old.body, new.body, f"{name}.")
        if isinstance(old, Function) and isinstance(new, Function):
            if _form(old) == _form(new):
                return None
            for had, has in zip(old.decorator_list, new.decorator_list, strict=False):
                added_assertions.drop_added_cases(had, has, self.tables)
            added = Additions(old, self.attributes, self.harmful)
            if _signature(old) != _signature(new) or not added.are_harmless(new):
                return f"{name} was changed"
            self.harmless.append(f"{name} was only added to")
        return None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With one import per name, no `try` around imports, and no docstring or `pass`."""
    for node in body:
        if isinstance(node, ast.Try) and all(isinstance(part, ast.Import | ast.ImportFrom) for part in node.body):
            fallbacks = (part for handler in node.handlers for part in handler.body)
            yield from _statements([*node.body, *fallbacks, *node.orelse, *node.finalbody])
        elif isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.copy_location(ast.ImportFrom(node.module, [a], node.level), node) for a in node.names)
        elif not added_assertions.is_filler(node):
            yield node


def _key(node: ast.stmt) -> str:
    if isinstance(node, ast.ImportFrom):  # a package may offer one thing in several places
        return f"from {node.level} {_package(node)} {ast.dump(node.names[0])}"
    return f"{type(node).__name__} {node.name}" if isinstance(node, Function | ast.ClassDef) else ast.dump(node)


def _names(node: ast.stmt) -> list[str]:
    """What a plain definition, import or assignment binds."""
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        # `import os.path` binds `os`, but to what `import os` would.
        return [alias.asname or alias.name for alias in node.names if alias.name != "*"]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    parts = [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return names if len(names) == len(parts) else []


def _package(node: ast.ImportFrom) -> str:
    return (node.module or "").partition(".")[0]


def _is_plain_import(node: ast.stmt) -> bool:
    """It gives a name its usual meaning."""
    if isinstance(node, ast.ImportFrom):
        return not node.level and _package(node) in sys.stdlib_module_names and not node.names[0].asname
    return isinstance(node, ast.Import) and not node.names[0].asname


def _bindings(block: ast.AST) -> Iterator[ast.stmt]:
    """The statements that bind a name in the block's own scope, or could."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.stmt) and (_names(node) or (isinstance(node, ast.Expr) and _rebinds(node))):
            yield from _statements([node])
        else:
            yield from _bindings(node)


def _rebinds(node: ast.stmt) -> bool:
    """It can change names other than those that it is seen to."""
    parts = [] if isinstance(node, Function | ast.ClassDef) else ast.walk(node)
    return any(isinstance(part, ast.Name) and part.id in _REBINDERS for part in parts)


def _heading(node: ast.ClassDef) -> list[str]:
    return [ast.dump(part) for part in [*node.decorator_list, *node.bases, *node.keywords]]


def _signature(node: Function) -> list[str]:
    return [ast.dump(part) for part in [*node.decorator_list, node.args]]


def _form(node: Function) -> list[str]:
    return [*_signature(node), *map(ast.dump, _statements(node.body))]


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _is_autouse(node: ast.stmt) -> bool:
    return isinstance(node, Function) and any("autouse" in ast.dump(part) for part in node.decorator_list)


def outline(source: bytes) -> tuple[dict[str, tuple[list[str], str | None]], list[str]]:
    """Each test's form and docstring line by its dotted name, and the form of whatever else is there."""
    tests: dict[str, tuple[list[str], str | None]] = {}
    rest: list[str] = []

    def walk(body: list[ast.stmt], prefix: str) -> None:
        for node in _statements(body):
            if isinstance(node, Function) and node.name.startswith("test"):
                line = (ast.get_docstring(node) or "").partition("\n")[0].strip()
                tests[prefix + node.name] = _form(node), line or None
            elif isinstance(node, ast.ClassDef):
                rest.append(f"{prefix}{node.name}: {_heading(node)}")
                walk(node.body, f"{prefix}{node.name}.")
            elif not isinstance(node, ast.Import | ast.ImportFrom):
                rest.append(f"{prefix}: {ast.dump(node)}")

    walk(parse(source).body, "")
    return tests, rest
