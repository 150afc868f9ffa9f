"""Run or preview a sweep, and print how it went."""

import contextlib
import json
import shlex
import sys

import click

from vmsweep.cli import display, tables
from vmsweep.cluster.local import local_ray
from vmsweep.driver import folder
from vmsweep.driver import preview as previewing
from vmsweep.driver import sweep as driver
from vmsweep.driver.plan import make_plan
from vmsweep.driver.request import Request
from vmsweep.records.text import printable


def sweep(request: Request, as_json: bool) -> None:
    # Standard output is for the results alone, whatever a task prints as it loads.
    with contextlib.redirect_stdout(sys.stderr):
        plan = make_plan(request)
        with display.watching() as watcher:
            results = driver.run(request, plan, local_ray, watcher)
    if as_json:
        click.echo(json.dumps(results.cells, indent=2))
    elif results.cells:
        tables.print_results(plan.cells, results.cells)
        logs = shlex.quote(str(results.folder / "logs"))
        click.echo(printable(f"Saved in {results.folder}. To read the transcripts: inspect view --log-dir {logs}"))
        for folder_name in (result["exports"] for result in results.cells if "exports" in result):
            click.echo(printable(f"Predictions and reports in the official format: {results.folder / folder_name}"))
    if not results.complete:
        ending = "The sweep is not complete. The same command runs what is missing or in error."
        click.echo(printable("\n".join([*results.stopped, ending])), err=True)
        sys.exit(1)


def preview(request: Request, as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        plan = make_plan(request)
        path = request.out or folder.default_path(plan)
        cells = previewing.cells(plan, path, request.validate)
    if as_json:
        click.echo(json.dumps(cells, indent=2))
    else:
        tables.print_preview(plan.cells, cells)
        click.echo(printable(f"Nothing was run. The sweep's folder would be {path}."))
