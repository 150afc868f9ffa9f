"""The user's own solver and tools, named as `file.py@name` or as Inspect registers them."""

import functools
import runpy
from pathlib import Path
from typing import Any, Literal

from inspect_ai.agent import as_solver, is_agent
from inspect_ai.solver import Generate, Solver, TaskState, chain, solver
from inspect_ai.tool import Tool
from inspect_ai.util import registry_create
from pydantic import InstanceOf

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.hashing import fingerprint

OwnSolver = str | InstanceOf[Solver] | None
OwnTools = str | list[str | InstanceOf[Tool]] | None


def load_solver(given: OwnSolver) -> Solver:
    made = _create("solver", given) if isinstance(given, str) else given
    if is_agent(made):
        return as_solver(made)
    if not callable(made) and not isinstance(made, list):
        raise InputError(f"The solver {given} returns {type(made).__name__}, not a solver or an agent.")
    return chain(made) if isinstance(made, list) else made


def load_tools(given: OwnTools) -> list[Tool]:
    made = [_create("tool", each) if isinstance(each, str) else each for each in _listed(given)]
    return [tool for each in made for tool in (each if isinstance(each, list) else [each])]


def sources(*given: OwnSolver | OwnTools) -> list[Solver]:
    """A step that puts the hash of the user's files into the cell's plan, so that a resume notices an edit."""
    named = (name for each in given for name in _listed(each) if isinstance(name, str) and "@" in name)
    texts = [Path(name.rpartition("@")[0]).read_bytes().hex() for name in named]
    return [own_code(fingerprint(texts))] if texts else []


@solver
def own_code(hash: str) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return state

    return solve


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _create(kind: Literal["solver", "tool"], reference: str) -> Any:
    file, at, name = reference.rpartition("@")
    try:
        if not at:
            return registry_create(kind, name if "/" in name else f"inspect_ai/{name}")
        names = _run(Path(file).absolute(), Path(file).read_bytes())
        if not callable(names.get(name)):
            raise unknown(f"{kind} in {file}:", name, (key for key in names if callable(names[key])))
        return names[name]()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The {kind} {reference} cannot be made ({type(error).__name__}: {error}). "
            "Give FILE.py@NAME, where NAME needs no arguments."
        ) from None


@functools.cache
def _run(file: Path, source: bytes) -> dict[str, Any]:
    return runpy.run_path(str(file))
