"""Make a `Sweep` of the TASK argument and the flags of `vmsweep run` or `vmsweep validate`."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vmsweep.cli import flag_values, options
from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, yaml_files
from vmsweep.driver.settings import resolving, sweep_file, typed_values
from vmsweep.driver.settings.file_texts import FileTexts
from vmsweep.driver.settings.sweep_settings import Sweep
from vmsweep.driver.settings.task_signatures import TaskSignatures
from vmsweep.records.settings.value_types import parse_limit, parse_tokens

_NOT_PARAMETERS = ("epochs", "limit", "generate_args")
"""-T and --set accept these names too, although they are settings of the sweep and not parameters of a task."""


@contextlib.contextmanager
def sweep_from(task: str, **flags: Any) -> Iterator[Sweep]:
    """Yield the resolved sweep.

    If `task` is a sweep file, the flags override it, and an error inside the block names the line that caused it.
    """
    if Path(task).suffix.lower() not in (".yaml", ".yml", ".json") or Path(task).is_dir():
        yield resolving.with_flags(Sweep(tasks=[task]), _fields([task], **flags))
        return
    document = yaml_files.read(Path(task))
    if isinstance(document.value, dict) and "cases" in document.value:
        raise InputError(f"{task} is a suite, not a sweep. Write: vmsweep run suite -T {shlex.quote(f'path={task}')}")
    sweep = sweep_file.from_document(document)
    fields = _fields([each.task for each in resolving.tasks_of(sweep)], **flags)
    with document.blamed():
        yield resolving.with_flags(resolving.resolve(sweep), fields)


def _fields(
    tasks: Sequence[str], params: Sequence[str], vary: Sequence[str], model_args: Sequence[str] = (), **flags: Any
) -> dict[str, Any]:
    """Return the fields of `Sweep` that the flags set. Only `params`, `vary` and `model_args` hold YAML."""
    fields = options.given(flags)
    fields["model_args"] = flag_values.plain_assignments("-M", model_args)
    axes = [flag_values.axis(word) for word in vary]
    varied = [name for name, _ in axes if name != "model"]
    if fixed := [name for name in varied if name in _NOT_PARAMETERS]:
        raise InputError(f"{fixed[0]} cannot be an axis. Set it once, with --set {fixed[0]}=VALUE.")

    values = {name: fields[name] for name in _NOT_PARAMETERS if name in fields}
    signatures = TaskSignatures()
    for name, typed in [*flag_values.assignments("-T", params), *axes]:
        value = _typed_value(name, typed, tasks, signatures)
        if name == "model":
            models = value if isinstance(value, list) else [value]
            fields["models"] = [*fields.get("models", []), *(str(model).strip() for model in models)]
        elif name not in values:
            values[name] = value
        elif values[name] is not value and values[name] != value:  # NaN is itself, but does not equal itself.
            raise InputError(
                f"{name} is given twice, as {values[name]!r} and {value!r}. To try both: --vary {name}=a,b"
            )
    fields |= {name: values.pop(name) for name in _NOT_PARAMETERS if name in values}

    if "token_budget" in fields:
        parse_tokens(fields["token_budget"])  # This refuses a malformed budget.
    if parse_limit(fields.get("limit", "0")) and fields.get("sample_ids"):
        raise InputError("Give --limit or --sample-id, not both.")
    files = FileTexts()
    fields["vary"] = files.filled({name: values[name] for name in varied}, tasks)
    fields["params"] = files.filled({name: value for name, value in values.items() if name not in varied}, tasks)
    return fields


def _typed_value(name: str, value: Any, tasks: Sequence[str], signatures: TaskSignatures) -> Any:
    """Give the value of a `-T` or a `--vary` the type that its name calls for."""
    if name == "model":
        return scalars.resolve(value, scalars.TEXT)
    if name == "epochs":
        return options.validated(name, scalars.resolve(value, {int}))
    if name == "limit":
        return options.validated(name, scalars.resolve(value, {int}) or 0)
    if name == "generate_args":
        if not isinstance(value, dict | None):
            raise InputError("generate_args must be a mapping, such as --set 'generate_args={\"temperature\": 0}'.")
        return typed_values.generate_args(value or {})
    return typed_values.parameters({name: value}, tasks, signatures)[name]
