"""`vmsweep run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vmsweep.cli import options
from vmsweep.records.errors import InputError

if TYPE_CHECKING:
    from vmsweep.driver.request import Request

MAX_SLOTS = 4096


@click.command()
@click.argument("task")
@click.option("--model", "models", multiple=True, metavar="PROVIDER/NAME", help="An Inspect model. Repeat it for more.")
@click.option(
    "-T",
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="A task parameter, or one of model, epochs, limit and generate_args.",
)
@click.option("--vary", multiple=True, metavar="NAME=A,B", help="Run a cell for each value of a task parameter.")
@click.option("-M", "model_args", multiple=True, metavar="NAME=VALUE", help="An argument for every model's provider.")
@click.option("--model-base-url", metavar="URL", help="Where the models' service is.")
@click.option("--epochs", type=click.IntRange(1), help="Episodes per sample. Default: the task's own number.")
@click.option("--epochs-reducer", metavar="A,B", help="How to combine a sample's epochs: mean, max, pass_at_2, ...")
@click.option("--limit", metavar="N|A-B", help="Only the first N samples, or samples A to B. 0 means all.")
@click.option("--sample-id", metavar="A,B", help="Only these samples.")
@click.option("--out", type=click.Path(path_type=Path), help="The sweep's folder. Default: one under runs/.")
@click.option("--slots", type=click.IntRange(1, MAX_SLOTS), help="Episodes at once per node. Default: by its cores.")
@options.network
@options.build_network
@options.images
@options.pass_env
@options.allow_emulation
@click.option("--dry-run", is_flag=True, help="Check the input and list the cells, but run nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def run(dry_run: bool, as_json: bool, **given: Any) -> None:
    """Run TASK: a built-in name, or an Inspect task as FILE.py@NAME or PACKAGE/NAME.

    Exits with 0 if every valid episode was scored, 1 if some are missing or in error, and 2 for bad input.
    The same command on the same folder runs what is missing.
    """
    from vmsweep.cli.sweeping import preview, sweep

    request = _request(**given)
    if dry_run:
        preview(request, as_json)
    else:
        sweep(request, as_json)


def _request(
    models: tuple[str, ...],
    settings: tuple[str, ...],
    vary: tuple[str, ...],
    model_args: tuple[str, ...],
    epochs: int | None,
    epochs_reducer: str | None,
    limit: str | None,
    sample_id: str | None,
    pass_env: tuple[str, ...],
    images: tuple[str, ...],
    **plain: Any,
) -> "Request":
    from vmsweep.cli import values
    from vmsweep.driver.request import Request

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
