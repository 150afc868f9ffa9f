"""Find the tasks that a reference names, and check the parameters given for them."""

import inspect
from collections.abc import Collection
from pathlib import Path

from inspect_ai import TaskInfo, list_tasks

from vmsweep.common.errors import InputError, MissingInput, is_our_bug, unknown
from vmsweep.inspect_api import loading
from vmsweep.tasks import catalog


def expand(reference: str) -> list[str]:
    """One reference per task, since a file or a folder may hold several."""
    benchmark = catalog.benchmarks().get(reference)
    if benchmark and not (benchmark.yields_to_folder and _is_own_task(reference)):
        return [benchmark.reference]
    file, at, name = reference.rpartition("@")
    try:
        if at and not Path(file).is_file():
            raise InputError(f"The task file {file} does not exist. Check the path before the @.", about=reference)
        if loading.task_function(reference):
            return [reference]
        if at:
            raise unknown(f"task in {file}:", name, [found.name for found in _listed(file)])
        if Path(reference).is_file():
            compile(Path(reference).read_bytes(), reference, "exec")  # Inspect lists no task in a broken file
        if found := _listed(reference):
            return [f"{task.file}@{task.name}" for task in found]
    except InputError:
        raise
    except Exception as error:
        if is_our_bug(error):
            raise
        raise InputError(f"The task {reference} cannot be loaded: {loading.describe(error)}") from None
    if Path(reference).exists():
        raise InputError(f"{reference} holds no function with the @task decorator.")
    hint = "Or give an Inspect task as FILE.py@NAME or PACKAGE/NAME."
    raise InputError(f"{unknown('task', reference, catalog.benchmarks())} {hint}", about=reference)


def _is_own_task(name: str) -> bool:
    """A folder of the user's tasks keeps its name, as it does under Inspect."""
    return Path(name).is_dir() and bool(_listed(name))


def _listed(pattern: str) -> list[TaskInfo]:
    path = Path(pattern)
    if path.is_absolute() or ".." in path.parts:  # Inspect only searches below the folder that it is given
        return list_tasks(path.name, absolute=True, root_dir=path.parent.resolve())
    return list_tasks(pattern, root_dir=Path.cwd())


def file_of(reference: str) -> Path | None:
    """That a task's or a scorer's reference names."""
    file, at, _ = reference.rpartition("@")
    return Path(file) if at else Path(reference) if reference.endswith(".py") else None


def short_name(reference: str) -> str:
    """A built-in task's own name, or else the reference."""
    benchmark = catalog.find(reference)
    return benchmark.name if benchmark else reference


def optional(reference: str) -> dict[str, object]:
    """Those of the task's parameters that have defaults."""
    function = loading.task_function(reference)
    assert function is not None
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}


def defaults(reference: str, given: Collection[str]) -> dict[str, object]:
    """The task's default parameters. Inspect only warns about an unknown one, and runs without it."""
    function = loading.task_function(reference)
    assert function is not None
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        for name in sorted(set(given) - named.keys()):
            raise unknown(f"parameter of {short_name(reference)}:", name, named)
    if missing := [name for name, value in named.items() if value is inspect.Parameter.empty and name not in given]:
        examples = catalog.rules_for(reference).examples
        flags = [word for name in missing for word in ("-T", f"{name}={examples.get(name, 'VALUE')}")]
        raise MissingInput(f"{short_name(reference)} has no default {' or '.join(missing)}.", flags)
    return named
