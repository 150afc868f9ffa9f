"""Run or preview a sweep, and print how it went."""

import contextlib
import json
import shlex
import sys

import click

from vmsweep.cli import display, tables
from vmsweep.cluster.local import local_ray
from vmsweep.driver import folder
from vmsweep.driver import sweep as driver
from vmsweep.driver.plan import make_plan
from vmsweep.driver.request import Request
from vmsweep.records.text import printable


def sweep(request: Request, as_json: bool) -> None:
    # Standard output is for the results alone, whatever a task prints as it loads.
    with contextlib.redirect_stdout(sys.stderr):
        plan = make_plan(request)
        with display.watching() as watcher:
            outcome = driver.run(request, plan, local_ray, watcher)
    if as_json:
        click.echo(json.dumps(outcome.results, indent=2))
    elif outcome.results:
        tables.print_results(plan.cells, outcome.results)
        logs = shlex.quote(str(outcome.folder / "logs"))
        click.echo(printable(f"Saved in {outcome.folder}. To read the transcripts: inspect view --log-dir {logs}"))
        for folder_name in (result["exports"] for result in outcome.results if "exports" in result):
            click.echo(printable(f"Predictions and reports in the official format: {outcome.folder / folder_name}"))
    if not outcome.complete:
        click.echo("The sweep is not complete. The same command runs what is missing or in error.", err=True)
        sys.exit(1)


def preview(request: Request, as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        plan = make_plan(request)
    cells = [
        {
            "cell": cell.id,
            "task": cell.name,
            "model": cell.recipe.model,
            "params": cell.identity["params"],
            "samples": len(cell.rows) * cell.epochs,
            "invalid": sum(row.invalid is not None for row in cell.rows) * cell.epochs,
            "images": sorted({name for key in cell.stacks for name in plan.stacks[key].image_names}),
        }
        for cell in plan.cells
    ]
    if as_json:
        click.echo(json.dumps(cells, indent=2))
    else:
        tables.print_preview(plan.cells, cells)
        click.echo(
            printable(f"Nothing was run. The sweep's folder would be {request.out or folder.default_path(plan)}.")
        )
