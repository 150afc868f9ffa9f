"""`vmsweep run`."""

from typing import Any

import click

from vmsweep.cli import options


@click.command()
@click.argument("task")
@click.option("--model", "models", multiple=True, metavar="PROVIDER/NAME", help="An Inspect model. Repeat it for more.")
@options.settings
@options.vary
@click.option("-M", "model_args", multiple=True, metavar="NAME=VALUE", help="An argument for every model's provider.")
@options.model_base_url
@click.option("--epochs", type=click.IntRange(1), help="Episodes per sample. Default: the task's own number.")
@click.option("--epochs-reducer", metavar="A,B", help="How to combine a sample's epochs: mean, max, pass_at_2, ...")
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
@options.max_connections
@options.model_patience
@click.option("--token-budget", metavar="N", help="The most tokens that the whole sweep may use, such as 400M.")
@click.option(
    "--cost-budget", type=click.FloatRange(0, 1e12, min_open=True), metavar="DOLLARS", help="The most that it may cost."
)
@click.option("--model-cost-config", metavar="FILE", help="Each model's prices, as in Inspect.")
@click.option("--validate/--no-validate", default=None, help="Check a built-in task's rows first. Default: yes.")
@click.option(
    "--keep-files/--no-keep-files",
    default=None,
    help="Keep each episode's final files, for score and shell. Default: yes.",
)
@options.for_a_cluster
@click.option("--fail-under", type=float, metavar="SCORE", help="Exit with 3 if a cell's score is lower than this.")
@click.option("--dry-run", is_flag=True, help="Check the input and count what is left to do, but run nothing.")
@options.as_json
def run(fail_under: float | None, dry_run: bool, detach: bool, as_json: bool, **given: Any) -> None:
    """Run TASK: a built-in name, an Inspect task as FILE.py@NAME or PACKAGE/NAME, or a sweep.yaml.

    Exits with 0 if every valid episode was scored, 1 if some are missing or in error, and 2 for bad input.
    The same command on the same folder runs what is missing.
    """
    from vmsweep.cli.run_and_print import preview, sweep
    from vmsweep.cli.sweep_flags import request

    with request(**given) as asked:
        if dry_run:
            preview(asked, as_json)
        else:
            sweep(asked, as_json, detach, fail_under=fail_under)
