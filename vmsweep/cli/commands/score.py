"""`vmsweep score`."""

from pathlib import Path
from typing import Any

import click

from vmsweep.cli import options
from vmsweep.common.errors import InputError


@click.command()
@options.folder
@click.option("--scorer", metavar="NAME", help="Add its scores: judge, one of Inspect's, FILE.py@NAME or PACKAGE/NAME.")
@click.option("-S", "scorer_args", multiple=True, metavar="NAME=VALUE", help="An argument for the scorer.")
@click.option("--model", metavar="PROVIDER/NAME", help="The model that the scorer may ask.")
@click.option("-M", "model_args", multiple=True, metavar="NAME=VALUE", help="An argument for that model's provider.")
@options.model_base_url
@options.max_connections
@options.model_patience
@options.slots
@options.images
@options.pass_env
@options.allow_emulation
@options.for_a_cluster
@options.as_json
def score(folder: Path, scorer: str | None, as_json: bool, **flags: Any) -> None:
    """Derive the verdicts, logs, results and report of the sweep in DIR again, with no model, key or VM.

    With --scorer, first add that scorer's scores. If it uses the sandbox, it gets each episode's final files in a
    fresh VM. Exits with 1 if an episode is left without one; the same command scores what is missing.
    """
    from vmsweep.cli import flag_values, run_and_print, sweep_flags
    from vmsweep.driver.settings.file_texts import FileTexts
    from vmsweep.driver.settings.request import Request

    if not scorer and (scorer == "" or any(value for name, value in flags.items() if name != "allow_emulation")):
        raise InputError("Those options are for a scorer that is to be added. Give --scorer NAME too.")
    detach, model = flags.pop("detach"), flags.pop("model")
    flags["scorer_args"] = FileTexts().filled(flag_values.plain_assignments("-S", flags["scorer_args"]))
    flags["model_args"] = flag_values.plain_assignments("-M", flags["model_args"])
    flags |= {name: sweep_flags.names(*flags[name]) for name in ("pass_env", "send_env")}
    flags |= {name: list(flags[name]) for name in ("images", "send", "requirements")}
    run_and_print.sweep(Request([], [model] if model else [], out=folder, scorer=scorer, **flags), as_json, detach)
