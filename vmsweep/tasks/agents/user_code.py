"""Load the user's own solver and tools, which are named as `file.py@name` or by their names in Inspect's registry."""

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
    """Return one solver from a solver, an agent, a list of solvers, or a reference to any of these."""
    loaded = _create("solver", given) if isinstance(given, str) else given
    if is_agent(loaded):
        return as_solver(loaded)
    if isinstance(loaded, list):
        return chain(loaded)
    if not callable(loaded):
        raise InputError(f"The solver {given} returns {type(loaded).__name__}, not a solver or an agent.")
    return loaded


def load_tools(given: OwnTools) -> list[Tool]:
    """Return the given tools as a flat list. A reference may stand for one tool or for a list of tools."""
    tools: list[Tool] = []
    for each in _as_list(given):
        loaded = _create("tool", each) if isinstance(each, str) else each
        tools += loaded if isinstance(loaded, list) else [loaded]
    return tools


def source_hash_steps(*given: OwnSolver | OwnTools) -> list[Solver]:
    """Return a step that puts the hash of the user's files into the cell's plan, so that a resume notices an edit.

    The list is empty if no reference names a file.
    """
    contents = []
    for each in given:
        for reference in _as_list(each):
            if isinstance(reference, str) and "@" in reference:
                contents.append(Path(reference.rpartition("@")[0]).read_bytes().hex())
    return [own_code(fingerprint(contents))] if contents else []


@solver
def own_code(hash: str) -> Solver:
    """Do nothing. This step exists so that Inspect records `hash` in the plan."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return state

    return solve


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return given if isinstance(given, list) else [given]


def _create(kind: Literal["solver", "tool"], reference: str) -> Any:
    """Call the factory that a reference names, with no arguments, and return what it makes."""
    file, at, name = reference.rpartition("@")
    try:
        if not at:
            return registry_create(kind, name if "/" in name else f"inspect_ai/{name}")
        names = _run_file(Path(file).absolute(), Path(file).read_bytes())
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
def _run_file(file: Path, source: bytes) -> dict[str, Any]:
    """Run a Python file once and return its globals. `source` is only a cache key, so an edited file is run again."""
    return runpy.run_path(str(file))
