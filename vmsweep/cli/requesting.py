"""From the flags that `run` and `validate` share, and those of `run` alone, to a request."""

from collections.abc import Sequence
from typing import Any

from vmsweep.cli import values
from vmsweep.driver.request import Request
from vmsweep.records.errors import InputError


def request(
    settings: Sequence[str],
    vary: Sequence[str],
    limit: str | None,
    sample_id: str | None,
    pass_env: Sequence[str],
    images: Sequence[str],
    models: Sequence[str] = (),
    model_args: Sequence[str] = (),
    epochs: int | None = None,
    epochs_reducer: str | None = None,
    **plain: Any,
) -> Request:
    pairs = [*values.assignments("-T", settings), *(values.axis(word) for word in vary)]
    pairs += [(name, value) for name, value in [("epochs", epochs), ("limit", limit)] if value is not None]
    named = [name for listed in models for name in _names(listed)]
    given: dict[str, Any] = {}
    for name, value in pairs:
        if name == "model":
            named += [str(model).strip() for model in (value if isinstance(value, list) else [value])]
        elif given.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {given[name]!r} and {value!r}. To try both: --vary {name}=a,b")
    varied = [name for name, _ in map(values.axis, vary) if name != "model"]
    for name in {"epochs", "limit", "generate_args"}.intersection(varied):
        raise InputError(f"{name} cannot be an axis. Set it once, with --set {name}=VALUE.")

    epochs = given.pop("epochs", None)
    if epochs is not None and (type(epochs) is not int or epochs < 1):
        raise InputError(f"epochs is {epochs!r}, but must be a whole number from 1.")
    generate_args = given.pop("generate_args", None) or {}
    if not isinstance(generate_args, dict):
        raise InputError("generate_args must be a mapping, such as --set 'generate_args={\"temperature\": 0}'.")
    chosen = values.limit(str(given.pop("limit", None) or 0))
    if chosen and sample_id:
        raise InputError("Give --limit or --sample-id, not both.")
    return Request(
        models=named,
        axes={name: given[name] for name in varied},
        params={name: value for name, value in given.items() if name not in varied},
        model_args=dict(values.assignments("-M", model_args)),
        generate_args=generate_args,
        epochs=epochs,
        epochs_reducer=_names(epochs_reducer or "") or None,
        limit=chosen,
        sample_ids=_names(sample_id or "") or None,
        pass_env=[name for listed in pass_env for name in _names(listed)],
        images=list(images),
        **plain,
    )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
