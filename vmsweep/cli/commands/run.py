"""Define `vmsweep run`, which starts or resumes a sweep."""

from typing import Any

import click

from vmsweep.cli import options


@click.command()
@click.argument("task")
@options.settings_of("run")
@options.detach
@click.option("--fail-under", type=float, metavar="SCORE", help="Exit with 3 if a cell's score is lower than this.")
@click.option("--dry-run", is_flag=True, help="Check the input and count what is left to do, but run nothing.")
@options.as_json
def run(fail_under: float | None, dry_run: bool, detach: bool, as_json: bool, **flags: Any) -> None:
    """Run a sweep of TASK, or resume it.

    TASK is a built-in task's name, an Inspect task as FILE.py@NAME or PACKAGE/NAME, or a sweep.yaml. Repeating the
    command on the same folder runs only what is missing.

    Exits with 0 if every valid episode was scored, 1 if some are missing or in error, and 2 for bad input.
    """
    from vmsweep.cli import run_and_print, sweep_flags
    from vmsweep.driver.operations.operation import RunSweep

    with sweep_flags.sweep_from(**flags) as sweep:
        if dry_run:
            run_and_print.preview(RunSweep.of(sweep), as_json)
        else:
            run_and_print.run(RunSweep.of(sweep), as_json, detach, fail_under=fail_under)
