"""`vmsweep report` and `vmsweep export`."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import click

from vmsweep.cli import options
from vmsweep.common.errors import InputError
from vmsweep.common.text import printable

_sources = click.argument("given", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
PRINTED = (
    *("rates", "suspect_rows", "kinds", "attempts", "paired", "counts", "outcomes", "differences"),
    *("judges", "agreement", "confusion", "board"),
)


@click.command()
@_sources
@click.option(
    "--out", type=click.Path(path_type=Path), help="Default: report.html, in DIR for one sweep, or else here."
)
@options.as_json
def report(given: tuple[Path, ...], out: Path | None, as_json: bool) -> None:
    """Print the rates of sweeps or Inspect logs, and write them with plots and evidence as one page of HTML."""
    from vmsweep.cli import tables
    from vmsweep.driver.report import tables as report_tables
    from vmsweep.driver.report import write_report
    from vmsweep.driver.report.board import board_tables

    paths = _local(given)
    target, made = _target(paths, out, write_report.FILE, (".html", ".htm")), write_report.make(paths)
    with _writable(target):
        made.write(target)
    if as_json:
        click.echo(json.dumps(made.as_json() | {"page": str(target)}, indent=2))
        return
    for section, cells, board in made.sections:
        found = report_tables.of(section) | board_tables.of(section, cells, board)
        # Another task's own metrics may be all that there is to say of it.
        for name in PRINTED if any(section.splits) else (*PRINTED, "metrics"):
            if shown := found.get(name):
                tables.show(f"{section.task}: {shown.title}", tables.table(shown.headings, shown.rows))
                tables.show(*filter(None, [shown.note]), "")
    tables.show(*made.notices, f"The report is in {target}.")


@click.command()
@_sources
@click.option(
    "--out",
    type=click.Path(path_type=Path, allow_dash=True),
    help="A file, or - for standard output. Default: episodes.FORMAT, in DIR for one sweep, or else here.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "parquet", "jsonl"], case_sensitive=False),
    help="Default: by the name of --out, or else csv.",
)
@click.option("--board", is_flag=True, help="Write the message board's posts instead, as a snapshot for -T board=FILE.")
@click.option("--cohort", "cohorts", multiple=True, metavar="NAME", help="With --board, only this one's. Repeatable.")
def export(given: tuple[Path, ...], out: Path | None, form: str | None, board: bool, cohorts: tuple[str, ...]) -> None:
    """Write a row for each episode of sweeps or Inspect logs, as CSV, Parquet or JSON Lines."""
    from vmsweep.driver.report import export as exporting
    from vmsweep.driver.report import read_logs

    if cohorts and not board:
        raise InputError("--cohort chooses the posts of a snapshot. Give --board too.")
    if board:
        if form not in (None, "jsonl"):
            raise InputError(f"A board's snapshot is JSON Lines, not {form}. Leave out --format.")
        _export_board(_local(given), out, cohorts)
        return
    named = exporting.FORMATS.get(out.suffix.lower()) if out else None
    if form and named not in (None, form):
        raise InputError(f"--format is {form}, but --out names a {named} file. Give one of them.")
    paths, form = _local(given), form or named or "csv"
    endings = tuple(ending for ending, kind in exporting.FORMATS.items() if kind == form)
    target = None if str(out) == "-" else _target(paths, out, f"episodes.{form}", endings)
    sources = read_logs.read(paths)
    with _opened(target) as file:
        count = exporting.write(sources.cells, form, file)
    told = f"Wrote {count:,} episode{'s' * (count != 1)} to {target or 'standard output'}."
    click.echo(printable("\n".join([*sources.notices, told])), err=True)


def _export_board(paths: list[Path], out: Path | None, cohorts: Sequence[str]) -> None:
    from vmsweep.driver.board import record
    from vmsweep.driver.report import read_logs
    from vmsweep.driver.report.board import snapshot

    target = None if str(out) == "-" else _target(paths, out, "snapshot.jsonl", (".jsonl",))
    sources = read_logs.read(paths)
    posts, summary = snapshot.snapshot(sources.cells, cohorts)
    with _opened(target) as file:
        file.write(record.as_snapshot(posts))
    click.echo(printable("\n".join([*sources.notices, f"{summary} Wrote {target or 'standard output'}."])), err=True)


@contextlib.contextmanager
def _opened(target: Path | None) -> Iterator[BinaryIO]:
    from vmsweep.common import atomic

    if target is None:
        yield sys.stdout.buffer
    else:
        with _writable(target), atomic.replacing(target) as draft, draft.open("wb") as file:
            yield file


def _local(given: Sequence[Path]) -> list[Path]:
    from vmsweep.cli import progress_display
    from vmsweep.driver.folder import run_pointer
    from vmsweep.driver.operations import score_again
    from vmsweep.launch import local_folder

    watcher = progress_display.plain()
    paths = [local_folder.up_to_date(each, watcher.note) for each in given]
    for path, named in zip(paths, given, strict=True):
        if path == named and not (
            (pointer := run_pointer.read(path)) and pointer.pending
        ):  # or its driver is elsewhere
            score_again.catch_up(path, watcher)
    return paths


def _target(paths: list[Path], out: Path | None, name: str, endings: tuple[str, ...]) -> Path:
    """Its ending is checked, so that a slip never writes over a log or a part of a sweep."""
    from vmsweep.driver.report import read_logs

    if out is None:
        return paths[0] / name if len(paths) == 1 and read_logs.is_sweep(paths[0]) else Path(name)
    if out.is_dir():
        return out / name
    if out.suffix.lower() not in endings:
        raise InputError(f"--out {out} must be a folder that exists, or a file whose name ends in {endings[0]}.")
    if (out.name in ("events.jsonl", "index.jsonl") and out.exists()) or _is_in_a_record(out):
        raise InputError(f"--out {out} would write over a part of a sweep. Choose another name.")
    return out


def _is_in_a_record(path: Path) -> bool:
    folder = path.absolute().parent
    return folder.name == "board" and (folder.parent / "manifest.json").exists()


@contextlib.contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None
