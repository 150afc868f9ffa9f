"""Define `vmsweep score`, which scores a stored sweep again and can add a scorer to it."""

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
@options.settings_of("score")
@options.detach
@options.as_json
def score(
    folder: Path,
    scorer: str | None,
    scorer_args: tuple[str, ...],
    model: str | None,
    model_args: tuple[str, ...],
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Score the sweep in DIR again, or add a scorer to it.

    The verdicts, logs, results and report are derived again from what the sweep stored, with no model, key or VM.

    With --scorer, that scorer's scores are added first. A scorer that uses the sandbox gets each episode's final files
    in a fresh VM. Exits with 1 if an episode is left without the score. Repeating the command scores what is missing.
    """
    from vmsweep.cli import flag_values, run_and_print
    from vmsweep.driver.operations.operation import ScoreAgain
    from vmsweep.driver.settings.file_texts import FileTexts
    from vmsweep.records.settings.run_settings import Settings

    fields = options.given(flags)
    is_for_a_scorer = fields.keys() - {"allow_emulation"} or scorer_args or model or model_args or detach
    if scorer == "" or (scorer is None and is_for_a_scorer):
        raise InputError("Those options are for a scorer that is to be added. Give --scorer NAME too.")
    arguments = FileTexts().filled(flag_values.plain_assignments("-S", scorer_args))
    settings = Settings(
        out=folder,
        models=[model] if model else [],
        model_args=flag_values.plain_assignments("-M", model_args),
        **fields,
    )
    run_and_print.run(ScoreAgain(settings, scorer, arguments), as_json, detach)
