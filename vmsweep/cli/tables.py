"""Tables of cells."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vmsweep.driver.plan import Cell
from vmsweep.records.text import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Every value stays text, and a column that is empty throughout is left out."""
    texts = [[printable(str(value)) for value in row] for row in rows]
    shown = [place for place in range(len(headings)) if not texts or any(row[place] for row in texts)]
    columns = (Column(Text(printable(headings[place])), overflow="fold") for place in shown)
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in texts:
        result.add_row(*(Text(row[place]) for place in shown))
    return result


def show(*parts: Table | str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a row to a line, for grep
    for part in parts:
        console.print(printable(part) if isinstance(part, str) else part)


def print_results(cells: Sequence[Cell], results: Sequence[dict[str, Any]]) -> None:
    names = {result["score_name"] for result in results} - {None}
    rows = [
        [
            result["model"],
            cell.label,
            "-" if result["score"] is None else f"{result['score']:.3f}",
            result["score_name"] or "" if len(names) > 1 else "",
            f"{result['completed']}/{result['samples']}",
            result["errors"] or "",
            f"{result['tokens_input'] + result['tokens_output']:,}",
            ", ".join(f"{label} {count}" for label, count in result.get("outcomes", {}).items()),
        ]
        for cell, result in zip(cells, results, strict=True)
    ]
    show("", table(["model", "cell", "score", "metric", "scored", "errors", "tokens", "outcomes"], rows), "")
    if len(names) == 1:
        show(f"The score is {names.pop()}.")
    if any(cell.scripted for cell in cells):
        show("Scripted models play fixed answers: their scores say nothing about any real model.")
    for cell, result in zip(cells, results, strict=True):
        if result["error"]:
            show(f"{cell.title}: {result['error']}")


def print_preview(cells: Sequence[Cell], previews: Sequence[dict[str, Any]]) -> None:
    rows = [
        [preview["model"], cell.label, preview["samples"], preview["invalid"] or "", _some(preview["images"])]
        for cell, preview in zip(cells, previews, strict=True)
    ]
    show(table(["model", "cell", "episodes", "invalid", "images"], rows), "")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
