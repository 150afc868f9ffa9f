"""Find the types of a task's parameters from its source.

The task is not imported here. Planning notes which modules a task imports, to send them to a cluster, so planning
must be the first to import it.
"""

import ast
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vmsweep.common.user_input import scalars
from vmsweep.tasks import catalog

_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "PositiveInt": int, "PositiveFloat": float}
_CONTAINERS = ("Optional", "Union", "list", "List", "Sequence", "Iterable", "tuple", "set")


class Signatures:
    """Looks up tasks' parameters. It reads each reference's source once, when it is first needed."""

    def __init__(self) -> None:
        self._tasks: dict[str, list[dict[str, scalars.ScalarTypes]]] = {}

    def types_of(self, references: Sequence[str], parameter: str) -> scalars.ScalarTypes:
        """Return the types that these tasks allow for a parameter, or no types if one of them does not say."""
        for reference in set(references) - self._tasks.keys():
            self._tasks[reference] = [_parameters(function) for function in _functions(reference)]
        found = [task[parameter] for each in references for task in self._tasks[each] if parameter in task]
        return set().union(*found) if all(found) else scalars.ANY


def _functions(reference: str) -> Iterator[ast.FunctionDef]:
    benchmark = catalog.find(reference)
    places, name = _sources(benchmark.reference if benchmark else reference)
    for path in (file for place in places for file in (place.rglob("*.py") if place.is_dir() else [place])):
        try:
            source = path.read_bytes()
            if b"task" not in source or f"def {name}".encode() not in source:
                continue
            statements = ast.parse(source).body
        except (OSError, SyntaxError, ValueError):
            continue  # planning says why a task cannot be loaded
        for function in statements:
            if isinstance(function, ast.FunctionDef) and name in ("", function.name):
                decorators = (each.func if isinstance(each, ast.Call) else each for each in function.decorator_list)
                if "task" in map(_name, decorators):
                    yield function


def _sources(reference: str) -> tuple[list[Path], str]:
    """Return the files or folders that hold a reference's tasks, and the task's name if the reference has one."""
    file, at, name = reference.rpartition("@")
    if at:
        return [Path(file)] if os.path.isfile(file) else [], name
    if os.path.exists(reference):
        return [Path(reference)], ""
    package, _, name = reference.partition("/")
    spec = importlib.util.find_spec(package) if name and re.fullmatch(r"[A-Za-z]\w*", package) else None
    return [Path(each) for each in (spec.submodule_search_locations or [] if spec else [])], name


def _parameters(function: ast.FunctionDef) -> dict[str, scalars.ScalarTypes]:
    arguments = function.args
    defaults = dict(zip(reversed(arguments.args), reversed(arguments.defaults), strict=False))
    defaults |= {each: value for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if value}
    found = {}
    for argument in [*arguments.args, *arguments.kwonlyargs]:
        kinds = set(_annotated(argument.annotation)) if argument.annotation else _like(defaults.get(argument))
        found[argument.arg] = scalars.ANY if object in kinds else kinds
    return found


def _annotated(node: ast.expr) -> Iterator[type]:
    """Yield the types in an annotation, with `object` for each that is not understood."""
    if isinstance(node, ast.BinOp):
        yield from (*_annotated(node.left), *_annotated(node.right))
    elif isinstance(node, ast.Subscript):
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if _name(node.value) == "Literal":
            yield from (type(item.value) if isinstance(item, ast.Constant) else object for item in items)
        elif _name(node.value) == "Annotated":
            yield from _annotated(items[0])
        elif _name(node.value) in _CONTAINERS:
            yield from (kind for item in items for kind in _annotated(item))
        else:
            yield object
    elif not (isinstance(node, ast.Constant) and node.value in (None, ...)):
        yield _TYPES.get(_name(node), object)


def _like(default: ast.expr | None) -> scalars.ScalarTypes:
    """Tell a parameter's types from its default. A default such as "auto" tells nothing, but "3.9" means text."""
    value = default.value if isinstance(default, ast.Constant) else None
    if isinstance(value, str) and re.fullmatch(r"[0-9][0-9.:-]*", value):
        return scalars.TEXT
    return scalars.NUMBER if type(value) in scalars.NUMBER else scalars.ANY


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
