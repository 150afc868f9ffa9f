"""`vmsweep attach` and `vmsweep cancel`."""

from pathlib import Path

import click

from vmsweep.cli import options


@click.command()
@options.folder
@options.as_json
def attach(folder: Path, as_json: bool) -> None:
    """Watch the sweep in DIR on its cluster, fetch its results, and exit as `run` would. Ctrl-C leaves it running."""
    from vmsweep.cli import progress_display, run_and_print
    from vmsweep.remote import follow_run, submit

    with run_and_print.detachable(), progress_display.watching() as watcher:
        path, link = follow_run.follower_for(folder, watcher)
        outcome = submit.follow(path, link)
    run_and_print.report(path, outcome, as_json)


@click.command()
@options.folder
def cancel(folder: Path) -> None:
    """Stop the sweep in DIR on its cluster, and fetch what it has finished. The command that began it resumes it."""
    from vmsweep.cli import progress_display, run_and_print
    from vmsweep.common.text import printable
    from vmsweep.remote import follow_run, submit

    with run_and_print.detachable(), progress_display.watching() as watcher:
        path, link = follow_run.follower_for(folder, watcher)
        was_running = link.cancel()
        submit.follow(path, link)
    click.echo(
        printable(f"The sweep {'has stopped' if was_running else 'had already ended'}. Its results are in {path}.")
    )
