"""Define `vmsweep validate`, which checks a task's rows without running a model on them."""

import dataclasses
from typing import Any

import click

from vmsweep.cli import options


@click.command()
@click.argument("task")
@options.settings_of("validate")
@click.option("--cache/--no-cache", default=True, help="Reuse earlier checks of the same row and image. Default: yes.")
@click.option("--diff/--no-diff", default=None, help="Show how each row's tests differ. Default: for up to 10 rows.")
@options.detach
@options.as_json
def validate(cache: bool, diff: bool | None, detach: bool, as_json: bool, **flags: Any) -> None:
    """Check the rows of a built-in TASK, or of a sweep.yaml's tasks, with no model.

    Exits with 0 if every row is valid, 1 if some are invalid or could not be checked, and 2 for bad input.
    """
    from vmsweep.cli import run_and_print, sweep_flags
    from vmsweep.driver.operations.operation import ValidateRows
    from vmsweep.driver.plan.planner import NO_MODEL

    with sweep_flags.sweep_from(**flags) as sweep:
        without_model = dataclasses.replace(sweep, models=[NO_MODEL], model_args={}, model_base_url=None)
        run_and_print.run(ValidateRows(without_model, use_cache=cache), as_json, detach, diff=diff)
