"""`vmsweep status`."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vmsweep.cli import options
from vmsweep.common.errors import InputError
from vmsweep.common.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from vmsweep.driver.folder.status import Status

LISTED = 10  # samples that an error offers to follow
WATCH_SECONDS = 2


@click.command()
@options.folder
@click.option("--watch", is_flag=True, help="Keep showing it until the sweep's driver ends.")
@click.option("--follow", metavar="SAMPLE", help="Print the transcript of this sample's running episode as it grows.")
@click.option("--cell", metavar="ID", help="With --follow: of this cell. The start of its id will do.")
@click.option("--epoch", type=click.IntRange(1), help="With --follow: of this epoch.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --watch or --follow, an object to a line.")
def status(folder: Path, watch: bool, follow: str | None, cell: str | None, epoch: int | None, as_json: bool) -> None:
    """Show how the sweep in DIR stands, whether or not it is running."""
    from vmsweep.launch.local_folder import watching

    if follow is None and (cell or epoch):
        raise InputError("--cell and --epoch choose among the episodes of --follow SAMPLE. Give that too.")
    with watching(folder, lambda text: click.echo(printable(text), err=True)) as (path, has_driver):
        if follow is None:
            _show(path, has_driver, watch, as_json)
        else:
            _follow(path, has_driver, follow, cell or "", epoch, as_json)


def _show(folder: Path, has_driver: Callable[[Path], bool], watch: bool, as_json: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    from vmsweep.cli import tables
    from vmsweep.driver.folder import status as statuses

    now, console = statuses.read(folder, has_driver), Console()
    if watch and not as_json and console.is_terminal:
        with Live(console=console, transient=True) as live:
            while now.state == "running":
                live.update(_rendered(now))
                time.sleep(WATCH_SECONDS)
                now = statuses.read(folder, has_driver)
    while True:
        if as_json:
            click.echo(json.dumps(now.model_dump(), indent=None if watch else 2))
        else:
            tables.show(_rendered(now))
        if not watch or now.state != "running":
            return
        time.sleep(WATCH_SECONDS)
        now = statuses.read(folder, has_driver)


def _rendered(now: "Status") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    from vmsweep.cli import progress_display, tables
    from vmsweep.driver.progress import ActivitySummary, Progress

    if now.starting and not now.cells:
        return Text("The sweep is starting.")
    headings = ["id", "model", "cell", "done", "running", "failed", "retries", "tokens", "cost"]
    rows = [
        [
            id,
            c.model,
            c.label,
            f"{c.done}/{c.planned}",
            c.running,
            c.failed,
            c.retries,
            f"{c.tokens:,}",
            tables.dollars(c.cost),
        ]
        for id, c in now.cells.items()
    ]
    counts = progress_display.summary(Progress(now.cells, waiting=now.waiting), now.seconds_left)
    lines = [f"The sweep is {'starting' if now.starting else now.state}: {counts}."]
    if now.nodes:
        lines.append(f"Nodes: {len(now.nodes)}, with {sum(now.nodes.values())} slots. Updated at {now.updated}.")
    lines += dict.fromkeys(cell.stopped for cell in now.cells.values() if cell.stopped)
    parts: list[RenderableType] = [tables.table(headings, rows), Text(printable("\n".join(["", *lines])))]
    if now.running:
        activities = ActivitySummary.of(now.running, now.updated)
        doing = ", ".join(f"{count} {activity}" for activity, count in activities.counts.items())
        parts += [Text(f"Doing: {doing}.\n"), progress_display.jobs_table(activities.longest)]
    return Group(*parts)


def _follow(
    folder: Path, has_driver: Callable[[Path], bool], sample: str, cell: str, epoch: int | None, as_json: bool
) -> None:
    from vmsweep.driver.folder import status as statuses

    episodes = [each for each in statuses.read(folder, has_driver).running if each.kind == "episode"]
    chosen = [e for e in episodes if str(e.sample) == sample and e.cell.startswith(cell) and epoch in (None, e.epoch)]
    if not chosen:
        others = ", ".join(list(dict.fromkeys(str(each.sample) for each in episodes))[:LISTED]) or "none"
        raise InputError(f"No such episode is running. Samples that are: {others}. Finished ones are in the logs.")
    click.echo(printable(f"Following sample {sample}, epoch {chosen[0].epoch}, of cell {chosen[0].cell}."), err=True)
    for event in statuses.follow(folder, chosen[0], has_driver):
        if text := json.dumps(event) if as_json else _told(event):
            click.echo(printable(text))


def _told(event: dict[str, Any]) -> str | None:
    match event:
        case {"type": "message", "role": role, "text": text, "tool_calls": calls}:
            called = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
            # Indented, so that no text can pass for a heading of ours.
            return f"[{role}]\n" + "".join(f"  {line}\n" for line in "\n".join([text, *called]).strip().split("\n"))
        case {"type": "llm.call", "error": str(error)}:
            return f"[the model call failed: {error[-300:]!r}]"
        case {"type": "episode", "status": str(ending)} if ending != "started":
            return f"[{ending}{': ' + repr(event['cause']) if event.get('cause') else ''}]"
    return None
