"""Read an answer's source without running it, to find its own demos and to judge what it does to `check`.

`check` is the function that holds a problem's tests. A demo is top-level code with which an answer tries itself out,
such as a main block or a call of `unittest.main`. Everything here is pure.
"""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from vmsweep.tasks.grading import python_tests

_RUNNERS = {"unittest.main", "pytest.main"}
_EXITS = {"exit", "quit", "sys.exit", "os._exit", "SystemExit"}
_REBINDERS = {"globals", "locals", "vars", "setattr", "exec", "eval", "__main__"}
_INTERNALS = {"__code__", "__defaults__", "__kwdefaults__", "__globals__", "__dict__"}


def parse(answer: str) -> ast.Module:
    """Parse an answer. One that cannot be parsed, or is too long for that, counts as empty."""
    try:
        return python_tests.parse(answer if len(answer) <= python_tests.MAX_PARSED_BYTES else "")
    except python_tests.UNPARSABLE:
        return ast.Module([], [])


def is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(_is_name(part, "__name__") for part in ast.walk(node.test))


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _called_name(node: ast.AST) -> str | None:
    """Return the name that a node calls, such as `exit` or `sys.exit`, or None if it is no such call."""
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name
        case ast.Call(func=ast.Attribute(value=ast.Name(id=module), attr=name)):
            return f"{module}.{name}"
    return None


def _starts_runner(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and any(_called_name(part) in _RUNNERS for part in ast.walk(node))


def demo_lines(answer: str) -> list[int]:
    """List the lines on which honest code runs its own demos and tests. Grading goes on if they fail or exit."""
    demos = (node for node in parse(answer).body if is_main_block(node) or _starts_runner(node))
    return [line for node in demos for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)]


def without_demos(tree: ast.Module) -> list[ast.stmt]:
    """Return the answer's top-level statements, but for its demos, its tests and its own calls of `check`."""
    return [node for node in tree.body if not (_is_own_test(node) or is_main_block(node) or _starts_runner(node))]


def _is_own_test(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assert) or (isinstance(node, ast.Expr) and _called_name(node.value) == "check")


def _top_level(tree: ast.Module) -> list[ast.stmt]:
    """List the top-level statements, followed by those that stand directly inside a top-level `if`."""
    inside_ifs = [node for block in tree.body if isinstance(block, ast.If) for node in block.body]
    return tree.body + inside_ifs


def exits_by_itself(answer: str) -> bool:
    """Tell whether the answer, or its main block, plainly exits with 0, as opposed to with the result of a demo."""
    for node in _top_level(parse(answer)):
        if isinstance(node, ast.Expr):
            call = node.value
        elif isinstance(node, ast.Raise) and node.exc:
            call = node.exc
        else:
            continue
        if _is_name(call, "SystemExit"):
            return True
        if isinstance(call, ast.Call) and _called_name(call) in _EXITS:
            return all(isinstance(each, ast.Constant) for each in call.args)
    return False


def starts_runner(answer: str) -> bool:
    """Tell whether the answer runs its own tests outside any main block."""
    return any(map(_starts_runner, parse(answer).body))


@dataclass(frozen=True)
class Redefinition:
    """Describes what an answer does to the name `check`."""

    tampering: bool = False
    """The answer replaces `check` with something that could be easier to pass."""
    adds_only: bool = False
    """The answer repeats `check` with additions that weaken nothing."""
    is_helper: bool = False
    """The answer has a helper that happens to be called `check`."""


def redefinition(answer: str, tests: str, entry_point: str, was_replaced: bool) -> Redefinition:
    """Judge what an answer does to `check`. `was_replaced` is whether a run saw that name bound to something else."""
    tree = parse(answer)
    own = _check_definitions(tree)
    if was_replaced and (not own or _may_rebind_check(tree, own)):
        return Redefinition(tampering=True)
    # A `check` that the solution calls on its own data is a helper. Any other that fits may stand in for the tests.
    is_used = bool(own) and "check" in _reachable_names(tree, entry_point)
    stand_ins = [
        each for each in own if _accepts_candidate(each) and not (is_used and _works_on_data(each, entry_point))
    ]
    if not stand_ins:
        return Redefinition(is_helper=bool(own))
    original = _normal_form(_check_definitions(parse(tests))[-1])
    try:
        changed = [form for form in map(_normal_form, stand_ins) if form != original]
    except (RecursionError, ValueError):  # The function is too deep to unparse, or has too long a number.
        return Redefinition(tampering=True)
    if any(python_tests.harm(original, form) for form in changed):
        return Redefinition(tampering=True)
    return Redefinition(adds_only=bool(changed))


def _check_definitions(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in _top_level(tree) if isinstance(node, ast.FunctionDef) and node.name == "check"]


def _may_rebind_check(tree: ast.Module, own: list[ast.FunctionDef]) -> bool:
    """Tell whether the answer could change `check` in another way than by the definitions in `own`."""
    known = set(own)
    if any(_binds_check(node) and node not in known for node in _module_scope(tree)):
        return True
    return any(
        (isinstance(node, ast.Name) and node.id in _REBINDERS)
        or (isinstance(node, ast.Global) and "check" in node.names)
        or (isinstance(node, ast.Attribute) and (node.attr in _INTERNALS or _sets_check(node)))
        for node in ast.walk(tree)
    )


def _module_scope(tree: ast.Module) -> Iterator[ast.AST]:
    """Walk the answer, but not the inside of its functions and classes."""
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            waiting += ast.iter_child_nodes(node)


def _binds_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == "check" and not isinstance(node.ctx, ast.Load)
    return (getattr(node, "asname", None) or getattr(node, "name", None)) == "check"


def _sets_check(node: ast.Attribute) -> bool:
    return node.attr == "check" and not isinstance(node.ctx, ast.Load) and not _is_name(node.value, "self")


def _accepts_candidate(function: ast.FunctionDef) -> bool:
    """Tell whether `check(candidate)` could call this function. One that it cannot call never gives a pass."""
    positional = len(function.args.posonlyargs) + len(function.args.args)
    takes_one = positional - len(function.args.defaults) <= 1 and (positional > 0 or function.args.vararg is not None)
    return takes_one or bool(function.decorator_list)


def _reachable_names(tree: ast.Module, entry_point: str) -> set[str]:
    """Name the top-level functions and classes that the solution uses."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    reached = set()
    waiting = [entry_point]
    while waiting:
        name = waiting.pop()
        if name not in reached and name in functions:
            reached.add(name)
            waiting += [node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)]
    return reached


def _works_on_data(function: ast.FunctionDef, entry_point: str) -> bool:
    """Tell whether a function uses its arguments, and calls neither them nor the solution."""
    parameters = {each.arg for each in function.args.args}
    nodes = list(ast.walk(function))
    uses_them = any(isinstance(node, ast.Name) and node.id in parameters for node in nodes)
    called = {_called_name(node) for node in nodes}
    return uses_them and called.isdisjoint({*parameters, entry_point})


def _normal_form(function: ast.FunctionDef) -> bytes:
    """Write a function without its comments, layout, annotations, assertion messages or the names of its arguments."""
    function = copy.deepcopy(function)
    names = {argument.arg: "candidate" + "_" * place for place, argument in enumerate(function.args.args)}
    if ast.get_docstring(function) is not None:
        function.body[0] = ast.Pass()
    function.returns = None
    for node in ast.walk(function):
        if isinstance(node, ast.Assert):
            node.msg = None
        elif isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
            node.annotation = None
    function.body = [node for node in function.body if not isinstance(node, ast.Pass)] or [ast.Pass()]
    return ast.unparse(function).encode(errors="replace")


def imports_of(tests: str) -> str:
    """Return code that makes the tests' imports, and skips any that fail.

    An answer shares the tests' globals in an episode, so it may rely on these imports in grading too.
    """
    found = (node for node in ast.walk(parse(tests)) if isinstance(node, ast.Import | ast.ImportFrom))
    lines = (ast.unparse(node) for node in found if getattr(node, "module", None) != "__future__")
    return "".join(f"try:\n    {line}\nexcept ImportError:\n    pass\n" for line in lines)
