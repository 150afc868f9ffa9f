"""`vmsweep validate`."""

import contextlib
import dataclasses
import json
import sys
from collections import Counter
from typing import Any

import click

from vmsweep.cli import options
from vmsweep.records.text import printable

FEW_ROWS = 10  # up to this many, the differences are shown unasked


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
@options.pass_env
@options.allow_emulation
@click.option("--cache/--no-cache", default=True, help="Reuse earlier checks of the same row and image. Default: yes.")
@click.option("--diff/--no-diff", default=None, help="Show how each row's tests differ. Default: for up to 10 rows.")
@options.as_json
def validate(cache: bool, diff: bool | None, as_json: bool, **given: Any) -> None:
    """Check the rows of a built-in TASK, or of a sweep.yaml's tasks, with no model.

    Exits with 0 if every row is valid, 1 if some are invalid or could not be checked, and 2 for bad input.
    """
    from vmsweep.cli import display, requesting
    from vmsweep.cluster.local import local_ray
    from vmsweep.driver import validation
    from vmsweep.driver.plan import NO_MODEL, make_plan

    with requesting.request(**given) as asked, contextlib.redirect_stdout(sys.stderr):
        request = dataclasses.replace(asked, models=[NO_MODEL], model_args={}, model_base_url=None)
        plan = make_plan(request)
        with display.watching() as watcher:
            folder, results = validation.run(request, plan, local_ray, watcher, cache)
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        _print(results, len(results) <= FEW_ROWS if diff is None else diff)
        click.echo(printable(f"Each row's difference and evidence are listed in {folder / 'validation.json'}."))
    if any(result["status"] != "valid" for result in results):
        sys.exit(1)


def _print(results: list[dict[str, Any]], with_differences: bool) -> None:
    from vmsweep.cli import tables

    for result in results:
        if with_differences and result["difference"]:
            click.echo(printable(f"\n{result['sample']}\n{result['difference']}"))
    columns = ["sample", "split", "status", "reason"]
    tables.show("", tables.table(columns, [[result[name] or "" for name in columns] for result in results]), "")
    counts = Counter(result["status"] for result in results)
    tables.show(f"Rows: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
