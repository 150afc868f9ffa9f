"""`vmsweep validate`."""

import dataclasses
from typing import Any

import click

from vmsweep.cli import options


@click.command()
@click.argument("task")
@options.settings
@options.vary
@options.limit
@options.sample_id
@options.out
@options.slots
@options.network
@options.build_network
@options.images
@options.image_source
@options.pass_env
@options.allow_emulation
@click.option("--cache/--no-cache", default=True, help="Reuse earlier checks of the same row and image. Default: yes.")
@click.option("--diff/--no-diff", default=None, help="Show how each row's tests differ. Default: for up to 10 rows.")
@options.for_a_cluster
@options.as_json
def validate(cache: bool, diff: bool | None, detach: bool, as_json: bool, **given: Any) -> None:
    """Check the rows of a built-in TASK, or of a sweep.yaml's tasks, with no model.

    Exits with 0 if every row is valid, 1 if some are invalid or could not be checked, and 2 for bad input.
    """
    from vmsweep.cli import run_and_print, sweep_flags
    from vmsweep.driver.plan.planner import NO_MODEL
    from vmsweep.remote.orders import Validate

    with sweep_flags.request(**given) as asked:
        request = dataclasses.replace(asked, models=[NO_MODEL], model_args={}, model_base_url=None)
        run_and_print.sweep(request, as_json, detach, Validate(cache), diff)
