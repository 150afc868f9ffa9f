"""Turn what a sweep's file holds into plain values for the fields of `Sweep`."""

from collections.abc import Collection, Sequence
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, size_guard, yaml_files
from vmsweep.driver.settings import typed_values
from vmsweep.driver.settings.task_signatures import Signatures

_NUMBERS = ("epochs", "limit", "slots", "max_connections", "token_budget", "cost_budget")
# `network: off` must not become a host that is named "off".
_SWITCHES = ("allow_emulation", "validate", "keep_files", "network", "build_network", "cluster")
# To read one of these keys as absent when its value was forgotten could cost money. Each has what its absence means.
_NEED_A_VALUE = {
    "cost_budget": "no budget",
    "token_budget": "no budget",
    "limit": "every sample",
    "model_base_url": "each provider's usual service",
}


def fields(document: yaml_files.Document, known: Collection[str]) -> Any:
    """`known` holds the names of the fields. What has the wrong shape is left for the caller to refuse."""
    sweep = document.value
    if not isinstance(sweep, dict):
        return None
    tasks = sweep.get("tasks")
    listed = tasks if isinstance(tasks, list) else [tasks]
    holders: list[tuple[list[str | int], object]] = [([], sweep)]
    holders += [(["tasks", number], task) for number, task in enumerate(listed)]
    _refuse_blanks(document, holders)
    _parse_axes(document, holders)
    signatures, references = Signatures(), list(dict.fromkeys(map(_reference, listed)))
    found = _settled(sweep | {"tasks": None}, known, references, signatures)
    if tasks is not None:
        found["tasks"] = [
            _settled(task, known, [_reference(task)], signatures)
            if isinstance(task, dict)
            else scalars.settled(task, scalars.TEXT)
            for task in listed
        ]
    return found


def _refuse_blanks(document: yaml_files.Document, holders: Sequence[tuple[list[str | int], object]]) -> None:
    """`holders` are the sweep and its tasks, each with the keys that lead to it."""
    for keys, holder in holders:
        for name, meaning in _NEED_A_VALUE.items():
            if isinstance(holder, dict) and holder.get(name, "given") is None and document.is_blank([*keys, name]):
                raise InputError(
                    f"{document.place([*keys, name])}: {name} has no value, which would mean {meaning}. "
                    "Give it one, or remove the line."
                )


def _parse_axes(document: yaml_files.Document, holders: Sequence[tuple[list[str | int], object]]) -> None:
    """Replace each axis that is written as for `--vary` by its list. Such text can have aliases of its own."""
    allowance, characters = size_guard.SizeGuard(str(document.path)), 0
    for keys, holder in holders:
        axes = holder.get("vary") if isinstance(holder, dict) else None
        if not isinstance(axes, dict):
            continue
        for name, values in axes.items():
            if isinstance(values, str):
                characters += len(values)
                if characters > yaml_files.MAX_BYTES:
                    raise InputError(f"{document.path} has more than 1 MiB of axes, with its aliases written out.")
                where = document.place([*keys, "vary", scalars.as_text(name)])
                axes[name] = typed_values.axis(values, f"{where}: vary.{scalars.as_text(name)}")
            allowance.add(axes[name])


def _reference(task: object) -> str:
    return scalars.as_text(task.get("task") if isinstance(task, dict) else task)


def _settled(
    holder: dict[Any, Any], known: Collection[str], tasks: Sequence[str], signatures: Signatures
) -> dict[str, Any]:
    """Settle the fields of the sweep, or of one of its tasks."""
    found: dict[str, Any] = {}
    for key, value in holder.items():
        name = scalars.as_text(key)
        if name not in known:
            found[name] = None
        elif value is None:
            continue  # a key whose lines have all been commented out says nothing
        elif name in ("params", "vary") and isinstance(value, dict):
            found[name] = typed_values.parameters(value, tasks, signatures)
        elif name == "generate_args" and isinstance(value, dict):
            found[name] = typed_values.generate_args(value)
        elif name == "images" and isinstance(value, dict):
            found[name] = {scalars.as_text(old): scalars.settled(new, scalars.TEXT) for old, new in value.items()}
        elif name in _NUMBERS:
            found[name] = scalars.settled(value, {float} if name == "cost_budget" else {int})
        else:
            found[name] = scalars.settled(value, scalars.ANY if name in _SWITCHES else scalars.TEXT)
    return found
