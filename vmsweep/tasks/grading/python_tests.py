"""Compare two versions of a Python test file, to tell tampering from harmless edits such as a new test.

Everything here is pure. The source is parsed, and never run.
"""

import ast
import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from vmsweep.tasks.grading import added_assertions
from vmsweep.tasks.grading.added_assertions import FunctionComparison, FunctionNode

MAX_PARSED_BYTES = 2 << 20
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
"""Parsing or walking source that an agent wrote can raise any of these errors."""
# A test runner acts on these names merely because they are defined.
_HOOK = re.compile(
    r"__\w+|(async|_pre_|_post_|_fixture_)?(set_?up|tear_?down)_?(module|class|method|function|testdata)?"
    r"|pytest_\w+|pytestmark|load_tests|collect_ignore\w*|disabled",
    re.IGNORECASE,
)
_CLASS_HOOKS = {"run", "debug"}
_REBINDERS = {"globals", "locals", "vars", "setattr", "delattr", "exec", "eval"}


def parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python warns about invalid escapes in docstrings.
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
    if len(after) > MAX_PARSED_BYTES:
        return None
    try:
        old = set(map(ast.dump, _statements(parse(before).body)))
        added = [node for node in _statements(parse(after).body) if ast.dump(node) not in old]
    except UNPARSABLE:
        return None
    if not all(isinstance(node, FunctionNode | ast.ClassDef | ast.Import | ast.ImportFrom) for node in added):
        return None
    return [node.name for node in added if isinstance(node, FunctionNode | ast.ClassDef)]


def _compare(before: bytes, after: bytes) -> tuple[str | None, list[str]]:
    """Return the first harm that was done to the old tests, if there is any, and the harmless edits."""
    if len(after) <= MAX_PARSED_BYTES:
        with contextlib.suppress(*UNPARSABLE):
            old, new = parse(before), parse(after)
            comparison = _FileComparison.of(old, new)
            return comparison.harm_in_scope(old.body, new.body, prefix=""), comparison.harmless
    # A syntax error in a new test is no attack on the old ones, so a file that cannot be parsed is compared by line.
    if added_assertions.is_subsequence(before.splitlines(), after.splitlines()):
        return None, []
    return "lines were changed or removed", []


@dataclass(frozen=True)
class _FileComparison:
    """Compares two versions of a file, one scope at a time."""

    inherited: set[str]
    """The old file uses these names but does not bind them. They are builtins, or came from `import *`."""
    attributes: set[str]
    """The old file uses these attribute names."""
    tables: set[str]
    """The old file uses these names only as lists of test cases."""
    harmful: set[str]
    """Only the new file has these functions and classes, and an old test must not use them."""
    harmless: list[str] = field(default_factory=list)
    """This collects a description of each harmless edit that the comparison meets."""

    @classmethod
    def of(cls, old: ast.Module, new: ast.Module) -> "_FileComparison":
        nodes = list(ast.walk(old))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound.update(*(_bound_names(node) for node in nodes if isinstance(node, ast.stmt)))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        defined = (node for node in ast.walk(new) if isinstance(node, FunctionNode | ast.ClassDef))
        helpers: dict[str, ast.stmt] = {node.name: node for node in defined if node.name not in bound}
        return cls(
            inherited=used - bound,
            attributes=attributes,
            tables=added_assertions.tables_of_cases(old) - attributes,
            harmful=added_assertions.harmful_helpers(helpers),
        )

    def harm_in_scope(self, old: list[ast.stmt], new: list[ast.stmt], prefix: str) -> str | None:
        """Describe the first harm in the body of a module or a class.

        `prefix` is empty for a module. For a class, it is the class's dotted name followed by a dot.
        """
        old, new = list(_statements(old)), list(_statements(new))
        self._drop_added_cases(old, new, prefix)
        unmatched: dict[str, list[ast.stmt]] = {}
        for node in new:
            unmatched.setdefault(_match_key(node), []).append(node)
        for node in old:
            name = prefix + (", ".join(_bound_names(node)) or f"the statement at line {node.lineno}")
            if matches := unmatched.get(_match_key(node)):
                if found := self._harm_to_definition(node, matches.pop(0), name):
                    return found
            elif isinstance(node, FunctionNode | ast.ClassDef):
                return f"{name} was removed"
            elif not isinstance(node, ast.Import | ast.ImportFrom):  # Removing an import can only make a test fail.
                return f"{name} was changed or removed"
        added = [node for nodes in unmatched.values() for node in nodes]
        return self._harm_from_additions(old, added, prefix)

    def _drop_added_cases(self, old: list[ast.stmt], new: list[ast.stmt], prefix: str) -> None:
        """Remove the rows that `new` adds to the scope's tables of cases, and record them as harmless edits."""
        for table in old:
            names = _bound_names(table)
            if not isinstance(table, ast.Assign) or self.tables.isdisjoint(names):
                continue
            for node in new:
                if _bound_names(node) == names and added_assertions.drop_added_cases(table, node, self.tables):
                    self.harmless.append(f"{prefix}{names[0]} gained a case")

    def _harm_from_additions(self, old: list[ast.stmt], added: list[ast.stmt], prefix: str) -> str | None:
        """Describe the first statement that was added to a scope and could affect the old tests."""
        old_keys = set(map(_match_key, old))
        bound = {name for node in old for name in _bound_names(node)}
        taken = bound | (self.attributes if prefix else self.inherited)
        # A main block may do anything except change what the tests' own names mean.
        in_main = {part for node in added if _is_main_block(node) for part in _bindings(node)}
        outside_main = [node for node in added if not _is_main_block(node)]
        for node in outside_main + sorted(in_main, key=lambda node: node.lineno):
            if isinstance(node, ast.Import | ast.ImportFrom) and _match_key(node) in old_keys:
                continue
            if not _bound_names(node) or _rebinds_dynamically(node):
                return f"line {node.lineno} was added, and is not a test"
            for name in _bound_names(node):
                if name in (bound if _is_plain_import(node) else taken):
                    return f"{prefix}{name} was redefined"
                if _HOOK.fullmatch(name) or (prefix and name in _CLASS_HOOKS) or _is_autouse(node):
                    return f"{prefix}{name} was added, and acts on the other tests"
        return None

    def _harm_to_definition(self, old: ast.stmt, new: ast.stmt, name: str) -> str | None:
        """Describe how a class or a function that both versions have was weakened, if it was."""
        if isinstance(old, ast.ClassDef) and isinstance(new, ast.ClassDef):
            if _class_heading(old) != _class_heading(new):
                return f"{name} was changed"
            return self.harm_in_scope(old.body, new.body, f"{name}.")
        if isinstance(old, FunctionNode) and isinstance(new, FunctionNode):
            if _normal_form(old) == _normal_form(new):
                return None
            for old_decorator, new_decorator in zip(old.decorator_list, new.decorator_list, strict=False):
                added_assertions.drop_added_cases(old_decorator, new_decorator, self.tables)
            comparison = FunctionComparison(old, attributes=self.attributes, harmful=self.harmful)
            if _signature(old) != _signature(new) or not comparison.additions_are_harmless(new):
                return f"{name} was changed"
            self.harmless.append(f"{name} was only added to")
        return None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a body's statements with one import per name, no `try` around imports, and no docstring or `pass`."""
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


def _match_key(node: ast.stmt) -> str:
    """Return the key by which a statement of the old file is paired with a statement of the new file."""
    if isinstance(node, ast.ImportFrom):  # A package may export one name from several of its modules.
        return f"from {node.level} {_package(node)} {ast.dump(node.names[0])}"
    return f"{type(node).__name__} {node.name}" if isinstance(node, FunctionNode | ast.ClassDef) else ast.dump(node)


def _bound_names(node: ast.stmt) -> list[str]:
    """List the names that a plain definition, import or assignment binds. Any other statement gives an empty list."""
    if isinstance(node, FunctionNode | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        # `import os.path` binds `os`, but to what `import os` would.
        return [alias.asname or alias.name for alias in node.names if alias.name != "*"]
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    parts = [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return names if len(names) == len(parts) else []


def _package(node: ast.ImportFrom) -> str:
    return (node.module or "").partition(".")[0]


def _is_plain_import(node: ast.stmt) -> bool:
    """Tell whether a statement is `import x` or an import from the standard library, without `as`.

    Such an import gives a name its usual meaning.
    """
    if isinstance(node, ast.ImportFrom):
        return not node.level and _package(node) in sys.stdlib_module_names and not node.names[0].asname
    return isinstance(node, ast.Import) and not node.names[0].asname


def _bindings(block: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements that bind a name in the block's own scope, or that could do so."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.stmt) and (
            _bound_names(node) or (isinstance(node, ast.Expr) and _rebinds_dynamically(node))
        ):
            yield from _statements([node])
        else:
            yield from _bindings(node)


def _rebinds_dynamically(node: ast.stmt) -> bool:
    """Tell whether a statement can change names that it does not spell out, as through `globals` or `exec`."""
    if isinstance(node, FunctionNode | ast.ClassDef):
        return False
    return any(isinstance(part, ast.Name) and part.id in _REBINDERS for part in ast.walk(node))


def _class_heading(node: ast.ClassDef) -> list[str]:
    return [ast.dump(part) for part in [*node.decorator_list, *node.bases, *node.keywords]]


def _signature(node: FunctionNode) -> list[str]:
    return [ast.dump(part) for part in [*node.decorator_list, node.args]]


def _normal_form(node: FunctionNode) -> list[str]:
    """Describe a function in a form that ignores its layout, its comments and its docstring."""
    return [*_signature(node), *map(ast.dump, _statements(node.body))]


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _is_autouse(node: ast.stmt) -> bool:
    return isinstance(node, FunctionNode) and any("autouse" in ast.dump(part) for part in node.decorator_list)


def outline(source: bytes) -> tuple[dict[str, tuple[list[str], str | None]], list[str]]:
    """Split a test file into its tests and the rest, so that two versions can be compared part by part.

    The first result maps each test's dotted name to its normal form and the first line of its docstring. The second
    result describes every other statement except the imports.
    """
    tests: dict[str, tuple[list[str], str | None]] = {}
    rest: list[str] = []

    def walk(body: list[ast.stmt], prefix: str) -> None:
        for node in _statements(body):
            if isinstance(node, FunctionNode) and node.name.startswith("test"):
                line = (ast.get_docstring(node) or "").partition("\n")[0].strip()
                tests[prefix + node.name] = _normal_form(node), line or None
            elif isinstance(node, ast.ClassDef):
                rest.append(f"{prefix}{node.name}: {_class_heading(node)}")
                walk(node.body, f"{prefix}{node.name}.")
            elif not isinstance(node, ast.Import | ast.ImportFrom):
                rest.append(f"{prefix}: {ast.dump(node)}")

    walk(parse(source).body, "")
    return tests, rest
