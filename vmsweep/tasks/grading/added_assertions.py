"""Decide whether what was added to an existing test function weakens it. Pure. The source is never run."""

import ast
import re
import unittest
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef

MAX_ADDED_STATEMENTS = 1000  # in one function, since each of them is compared with the old function

# Names that can end a test, or change what the code around them means.
_REACHES_OUT = re.compile(
    r"globals|locals|setattr|delattr|exec|eval|__import__|__builtins__|__(set|del)\w+__|__code__|_getframe"
    r"|currentframe|settrace|setprofile|_?exit|quit|abort|kill|SystemExit|(importor)?skip\w*|Skip\w*|xfail"
    r"|reload|addCleanup|addTypeEqualityFunc|enterContext|__enter__|_outcome"
)
_PATCHES = re.compile(r"(monkey)?patch|mocker|(override|modify)_settings")
# Calls that change their object or their argument, going by their names.
_MUTATES = re.compile(
    r"_*(append|extend|insert|remove|pop|popitem|popleft|clear|sort|reverse|add|discard|update|setdefault|next|send"
    r"|write|writelines|read|readline|readlines|readouterr|seek|truncate|close|save|delete|create|start|stop|reset"
    r"|register|unregister|enable|disable|shuffle|seed|fill|setitem|delitem|iadd|configure)(_\w*)?|set_\w+"
    r"|\w+_(update|create|clear)"
)
_ASSERTS = re.compile(r"_?(assert|check)\w*|raises|warns")
_PRINTS = re.compile(r"p?print|print_exc|print_stack|debug")
# Inside such a block, an exception, a warning, a query or some output is what the test is waiting for.
_WATCHES = re.compile(r"assert|raises|warn|suppress|captur|redirect|xfail|expectedFailure", re.IGNORECASE)
_READS_OUTPUT = re.compile(r"cap(sys|fd|log)\w*|captured_\w+|redirect_std\w+|assertLogs")
_REPORT_LINE = re.compile(r"\.\.\. ok\b|^(PASSED|XFAIL) \S+::|^test_\w+ ok$", re.MULTILINE)
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.NamedExpr)
_BLOCKS = ("body", "orelse", "finalbody", "handlers")


def is_filler(node: ast.AST) -> bool:
    """Return whether a statement is a docstring, a bare constant or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def drop_added_cases(old: ast.AST, new: ast.AST, tables: set[str]) -> bool:
    """Remove from `new` the rows that it adds to a table of cases, and return whether there were any."""
    match old, new:
        case ast.Assign(targets=[ast.Name(id=name)]), ast.Assign() if name in tables:
            return _drop_added_rows(old.value, new.value)
        case ast.For(), ast.For() if _checks_each(old):
            return _drop_added_rows(old.iter, new.iter)
        case ast.Call(func=ast.Attribute(attr="parametrize"), args=[_, had, *_]), ast.Call(args=[_, has, *_]):
            return _drop_added_rows(had, has, in_order=False)
    return False


def _drop_added_rows(had: ast.expr, has: ast.expr, in_order: bool = True) -> bool:
    if isinstance(had, ast.List | ast.Tuple) and isinstance(has, ast.List | ast.Tuple):
        old_rows, new_rows = [ast.dump(row) for row in had.elts], [ast.dump(row) for row in has.elts]
        known, present = set(old_rows), set(new_rows)
        added = [row for row, form in zip(has.elts, new_rows, strict=True) if form not in known]
        remaining = iter(new_rows)
        kept = all(row in (remaining if in_order else present) for row in old_rows)
        if kept and len(new_rows) > len(old_rows) and not any(map(_reaches_out, added)):
            has.elts = had.elts
            return True
    return False


def tables_of_cases(scope: ast.AST) -> set[str]:
    """Find the names that are used only as the cases of `parametrize`, or of a loop that asserts something."""
    uses: list[ast.expr] = []
    for node in ast.walk(scope):
        if isinstance(node, ast.For) and _checks_each(node):
            uses.append(node.iter)
        elif isinstance(node, ast.Call) and _callee(node) == "parametrize":
            uses += node.args[1:2]
    read = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    as_cases = set(uses)
    return {node.id for node in read} - {node.id for node in read if node not in as_cases}


def _checks_each(loop: ast.For) -> bool:
    parts = list(ast.walk(loop))
    asserts = any(isinstance(part, ast.Assert) or _ASSERTS.fullmatch(_callee(part)) for part in parts)
    return asserts and not any(isinstance(part, ast.Break | ast.Return) for part in parts)


@dataclass
class Additions:
    """The comparison of two versions of one function."""

    old: Function
    attributes: set[str]
    """Every attribute name that the old file uses."""
    harmful: Set[str]
    """The names that `harmful_helpers` gives for the new file."""

    def __post_init__(self) -> None:
        self._tables = tables_of_cases(self.old)
        self._taken = _variables(self.old) | {node.arg for node in ast.walk(self.old) if isinstance(node, ast.arg)}
        self._is_test = self.old.name.startswith("test") or self.old.name == "check"
        self._reads_output = any(map(_READS_OUTPUT.fullmatch, {*_words(self.old), *self._taken}))
        self._own: set[str] = set()

    def are_harmless(self, new: Function) -> bool:
        """Return whether `new` has every old statement in its place, and nothing else that could help them pass."""
        if _statement_count(new) > _statement_count(self.old) + MAX_ADDED_STATEMENTS:
            return False
        watched = any(_WATCHES.search(word) for part in self.old.decorator_list for word in _words(part))
        return self._block(self.old.body, new.body, watched, outermost=True)

    def _block(self, old: Sequence[ast.AST], new: Sequence[ast.AST], watched: bool, outermost: bool = False) -> bool:
        waiting = [node for node in old if not is_filler(node)]
        for node in (node for node in new if not is_filler(node)):
            if waiting and self._same(waiting[0], node, watched):
                del waiting[0]
            elif watched:
                if not self._is_plain_print(node):
                    return False
            elif not self._is_harmless(node, waiting if outermost else None):
                return False
        return not waiting

    def _same(self, old: ast.AST, new: ast.AST, watched: bool) -> bool:
        if not watched:
            drop_added_cases(old, new, self._tables)
        if ast.dump(old) == ast.dump(new):
            return True
        if type(old) is not type(new) or _heading(old) != _heading(new):
            return False
        contexts = [word for item in getattr(old, "items", []) for word in _words(item)]
        # An inner function may be what `raises` is given.
        watched = watched or any(map(_WATCHES.search, contexts)) or isinstance(old, Function | ast.ClassDef)
        catches = bool(getattr(old, "handlers", None))
        return all(
            self._block(getattr(old, name, []), getattr(new, name, []), watched or (catches and name == "body"))
            for name in _BLOCKS
        )

    def _is_plain_print(self, node: ast.AST) -> bool:
        match node:
            case ast.Expr(value=ast.Call(func=ast.Name(id="print"), args=shown, keywords=[])):
                parts = [part for each in shown for part in ast.walk(each)]
                plain = ast.Constant | ast.JoinedStr | ast.FormattedValue | ast.Name | ast.Load
                known = _variables(node) - {"print"} <= self._taken
                return known and all(isinstance(part, plain) for part in parts) and self._is_harmless(node, None)
        return False

    def _is_harmless(self, node: ast.AST, following: list[ast.AST] | None) -> bool:
        """Judge one added statement. `following` holds the old statements after it, unless it is in an old block."""
        # After a test's last old statement, only what outlasts the test could do harm.
        at_end = following == [] and self._is_test
        if _reaches_out(node, self.harmful) or (_patches(node) and not (at_end and isinstance(node, ast.With))):
            return False
        if isinstance(node, ast.Assign) and _is_fresh(node.value):
            self._own |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        elif not isinstance(node, ast.Expr | ast.Assert):
            self._own -= set(_bound(node))
        if not at_end and not all(self._is_free(name, following) for name in _bound(node)):
            return False
        return all(self._part_is_harmless(part, at_end) for part in _outside_functions(node))

    def _part_is_harmless(self, part: ast.AST, at_end: bool) -> bool:
        match part:
            case ast.Constant(value=str(text)):
                return not _REPORT_LINE.search(text)
            case ast.Attribute(ctx=ast.Store() | ast.Del(), value=ast.Name(id="self" | "cls"), attr=name):
                special = name.startswith(("_", "assert")) or hasattr(unittest.TestCase, name)
                return not special and name not in self.attributes
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return isinstance(part.value, ast.Name) and part.value.id in self._own
            case _ if at_end:
                return not isinstance(part, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal)
            case ast.Call() if _PRINTS.fullmatch(_callee(part)):
                files = [ast.unparse(each.value) for each in part.keywords if each.arg == "file"]
                return not self._reads_output and set(files) <= {"sys.stderr", "sys.stdout"}
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name))) if name in self._own:
                return True
            case ast.Call():
                return bool(_callee(part)) and not _MUTATES.fullmatch(_callee(part))
            case ast.Expr(value=ast.Call() as call):  # A call whose result is dropped is there for its effect.
                own = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) in self._own
                return own or bool(_ASSERTS.fullmatch(_callee(call)) or _PRINTS.fullmatch(_callee(call)))
            case ast.AugAssign():
                return isinstance(part.target, ast.Name) and part.target.id in self._own
        return not isinstance(part, (*_JUMPS, ast.Raise, ast.Delete, ast.Expr))

    def _is_free(self, name: str, following: list[ast.AST] | None) -> bool:
        """Return whether no old statement can see a new value of this variable."""
        if name not in self._taken:
            return True
        inner = [node for node in ast.walk(self.old) if isinstance(node, Function | ast.Lambda)][1:]
        if following is None or any(name in _variables(node) for node in inner):
            return False
        match next((node for node in following if name in _variables(node)), None):
            case ast.Assign(targets=[ast.Name()], value=value):
                return name not in _variables(value)
            case first:
                return first is None


def _statement_count(function: Function) -> int:
    return sum(isinstance(node, ast.stmt) for node in ast.walk(function))


def _heading(node: ast.AST) -> list[str]:
    """Describe a statement without the blocks that it holds."""
    fields = [value for name, value in ast.iter_fields(node) if name not in _BLOCKS]
    parts = [part for value in fields for part in (value if isinstance(value, list) else [value])]
    return [ast.dump(part) if isinstance(part, ast.AST) else repr(part) for part in parts]


def _callee(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


def _variables(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _words(node: ast.AST) -> set[str]:
    """Collect the names of the variables, attributes and imports in a piece of code."""
    attributes = {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    return _variables(node) | attributes | {part.name for part in ast.walk(node) if isinstance(part, ast.alias)}


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a statement, without the `return` statements of the functions that it defines."""
    inner = [part for part in ast.walk(node) if isinstance(part, Function)]
    returns = {part for function in inner for part in ast.walk(function) if isinstance(part, ast.Return)}
    return (part for part in ast.walk(node) if part not in returns and not is_filler(part))


def _bound(node: ast.AST) -> Iterator[str]:
    """List the variables that a statement binds in the scope where it stands."""
    match node:
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.alias():
            yield node.asname or node.name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.comprehension():
            pass
        case _:
            if isinstance(node, ast.ExceptHandler | ast.MatchAs) and node.name:
                yield node.name
            for child in ast.iter_child_nodes(node):
                yield from _bound(child)


def _is_fresh(value: ast.expr) -> bool:
    """Return whether an expression makes a new object, which no old statement can know."""
    made = isinstance(value, ast.List | ast.Dict | ast.Set | ast.Constant | ast.ListComp | ast.DictComp)
    return made or _callee(value)[:1].isupper() or _callee(value) in ("list", "dict", "set", "copy", "deepcopy")


def _patches(node: ast.AST) -> bool:
    return any(map(_PATCHES.fullmatch, _words(node)))


def _reaches_out(node: ast.AST, harmful: Set[str] = frozenset()) -> bool:
    """Return whether code, or a new helper that it uses, could end the test or change what other code means."""
    words = _words(node)
    words -= {"eval"} - _variables(node)  # Many projects have a harmless method of this name.
    return any(map(_REACHES_OUT.fullmatch, words)) or {"os", "system"} <= words or not harmful.isdisjoint(words)


def harmful_helpers(helpers: Mapping[str, ast.stmt]) -> set[str]:
    """Name the new functions and classes that reach out or change things, by themselves or through one another."""
    users: dict[str, list[str]] = {}
    for name, helper in helpers.items():
        for word in _words(helper):
            users.setdefault(word, []).append(name)
    waiting = [name for name, helper in helpers.items() if _changes_things(helper) or _reaches_out(helper)]
    found = set(waiting)
    while waiting:
        more = set(users.get(waiting.pop(), [])) - found
        found |= more
        waiting += more
    return found


def _changes_things(helper: ast.stmt) -> bool:
    """Return whether a new function or class writes to anything but its own variables and its own instance."""
    own = set(_bound(ast.Module(getattr(helper, "body", []), [])))
    if isinstance(helper, ast.ClassDef):
        own.add("self")
    for part in ast.walk(helper):
        match part:
            case ast.Global():
                return True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                if not _variables(part.value) & own:
                    return True
            case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if _MUTATES.fullmatch(name):
                if not _variables(receiver) & own:
                    return True
    return _patches(helper)
