"""From the flags that `run` and `validate` share, and those of `run` alone, to a request."""

import contextlib
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vmsweep.cli import flag_values
from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, yaml_files
from vmsweep.driver.settings import prices, sweep_settings, typed_values
from vmsweep.driver.settings.file_texts import FileTexts
from vmsweep.driver.settings.request import Request
from vmsweep.driver.settings.task_signatures import Signatures


@contextlib.contextmanager
def request(task: str, **flags: Any) -> Iterator[Request]:
    """If the task is a sweep's file, the flags come before what it says, and errors inside name its line."""
    if Path(task).suffix.lower() not in (".yaml", ".yml", ".json") or Path(task).is_dir():
        given = _given([task], **flags)
        yield _with_usable_prices(Request(task, given.pop("models", []), **given))
        return
    document = yaml_files.read(Path(task))
    if isinstance(document.value, dict) and "cases" in document.value:
        raise InputError(f"{task} is a suite, not a sweep. Write: vmsweep run suite -T {shlex.quote(f'path={task}')}")
    sweep = sweep_settings.from_file(document)
    given = _given([each if isinstance(each, str) else each.task for each in sweep.tasks], **flags)
    with document.blamed():
        yield _with_usable_prices(sweep_settings.request(sweep).overridden(given))


def _with_usable_prices(request: Request) -> Request:
    if request.cost_budget is not None:
        prices.require_per_million(request.prices)
    return request


def _given(
    tasks: Sequence[str],
    settings: Sequence[str],
    vary: Sequence[str],
    limit: str | None,
    sample_id: str | None,
    pass_env: Sequence[str],
    images: Sequence[str],
    send: Sequence[str],
    send_env: Sequence[str],
    requirements: Sequence[str],
    models: Sequence[str] = (),
    model_args: Sequence[str] = (),
    epochs: int | None = None,
    epochs_reducer: str | None = None,
    token_budget: str | None = None,
    model_cost_config: str | None = None,
    **plain: Any,
) -> dict[str, Any]:
    """Those of a request's fields that the flags set."""
    axes = [flag_values.axis(word) for word in vary]
    typed, signatures = [*flag_values.assignments("-T", settings), *axes], Signatures()
    pairs = [(name, _settled(name, value, tasks, signatures)) for name, value in typed]
    pairs += [(name, value) for name, value in [("epochs", epochs), ("limit", limit)] if value is not None]
    named = names(*models)
    given: dict[str, Any] = {}
    for name, value in pairs:
        if name == "model":
            named += [str(model).strip() for model in (value if isinstance(value, list) else [value])]
        elif given.setdefault(name, value) is not value and given[name] != value:
            raise InputError(f"{name} is given twice, as {given[name]!r} and {value!r}. To try both: --vary {name}=a,b")
    varied = [name for name, _ in axes if name != "model"]
    for name in {"epochs", "limit", "generate_args"}.intersection(varied):
        raise InputError(f"{name} cannot be an axis. Set it once, with --set {name}=VALUE.")

    epochs = given.pop("epochs", None)
    if epochs is not None and (type(epochs) is not int or epochs < 1):
        raise InputError(f"epochs is {epochs!r}, but must be a whole number from 1.")
    generate_args = given.pop("generate_args", None) or {}
    if not isinstance(generate_args, dict):
        raise InputError("generate_args must be a mapping, such as --set 'generate_args={\"temperature\": 0}'.")
    has_limit = "limit" in given
    chosen = sweep_settings.limit_of(str(given.pop("limit", None) or 0))
    if math.isnan(plain.get("cost_budget") or 0):
        raise InputError("--cost-budget must be a number of dollars.")
    if math.isnan(plain.get("model_patience") or 0):
        raise InputError("--model-patience must be a number of minutes.")
    if chosen and sample_id:
        raise InputError("Give --limit or --sample-id, not both.")
    files = FileTexts()
    fields = dict(
        models=named,
        axes=files.filled({name: given[name] for name in varied}, tasks),
        params=files.filled({name: value for name, value in given.items() if name not in varied}, tasks),
        model_args=flag_values.plain_assignments("-M", model_args),
        generate_args=generate_args,
        epochs=epochs,
        epochs_reducer=names(epochs_reducer or "") or None,
        token_budget=None if token_budget is None else sweep_settings.tokens_of(token_budget),
        sample_ids=names(sample_id or "") or None,
        pass_env=names(*pass_env),
        images=list(images),
        send=list(send),
        send_env=names(*send_env),
        requirements=list(requirements),
        **plain,
    )
    off = [("validate", False), ("keep_files", False)]  # the switches that are on unless they are turned off
    fields = {name: value for name, value in fields.items() if value or value == "" or (name, value) in off}
    if model_cost_config:
        fields |= {"prices": prices.read(model_cost_config), "prices_file": model_cost_config}
    return fields | ({"limit": chosen} if has_limit else {})


def _settled(name: str, value: Any, tasks: Sequence[str], signatures: Signatures) -> Any:
    """Settle the value of a `-T` or a `--vary` by what its name stands for."""
    if name == "model":
        return scalars.settled(value, scalars.TEXT)
    if name in ("epochs", "limit"):
        return scalars.settled(value, {int})
    if name == "generate_args" and isinstance(value, dict):
        return typed_values.generate_args(value)
    return typed_values.parameters({name: value}, tasks, signatures)[name]


def names(*texts: str) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]
