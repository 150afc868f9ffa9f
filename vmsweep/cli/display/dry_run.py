"""Show what a sweep would do before it is paid for: its cells, their estimated cost, and a cell's first request."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence

import click
from inspect_ai.hooks import BeforeModelGenerate

from vmsweep.cli.display import cell_tables, progress_display, tables
from vmsweep.cli.flags import flag_values
from vmsweep.common.errors import InputError, unknown
from vmsweep.common.text import first_few, printable
from vmsweep.compose import host_paths
from vmsweep.driver.folder.manifest import Manifest
from vmsweep.driver.operations import first_request
from vmsweep.driver.operations import preview as previewing
from vmsweep.driver.operations.operation import Planned, RunSweep
from vmsweep.driver.operations.preview import CellPreview
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.hashes.identity import CONNECTION_SETTINGS, as_json
from vmsweep.launch import start
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.settings.value_types import joined

_MAX_NAMES_LISTED = 3


def _plan(operation: RunSweep) -> Planned:
    with contextlib.redirect_stdout(sys.stderr), progress_display.planning():
        return start.plan(operation)


def preview(operation: RunSweep, as_json: bool) -> None:
    """Print what a run would do, and run nothing."""
    sweep = operation.settings
    planned = _plan(operation)
    sent = None
    with contextlib.redirect_stdout(sys.stderr):
        note = progress_display.plain().note
        runs_here = sweep.cluster is None
        cells = previewing.cells(planned.plan, planned.folder, sweep.validate, note, runs_here, operation.prices)
        if sweep.cluster:
            from vmsweep.remote import submit

            sent = submit.what_is_sent(planned)
    if as_json:
        click.echo(json.dumps(cells, indent=2))
    else:
        _print_cells(cells, operation)
        click.echo(printable(f"Nothing was run. The sweep's folder would be {planned.folder}."))
    if sent:
        click.echo(printable(f"It would send to {sweep.cluster}: {sent}."), err=as_json)


def after_pilot(planned: Planned, operation: RunSweep, as_json: bool) -> None:
    """Print what the rest of the sweep will take, now that its pilot has run."""
    validate = operation.settings.validate
    cells = previewing.cells(planned.plan, planned.folder, validate, lambda text: None, prices=operation.prices)
    if as_json:
        click.echo(json.dumps(cells, indent=2))
    else:
        _print_cells(cells, operation)
        click.echo(printable(f"The pilot is in {planned.folder}. The same command without --pilot runs the rest."))


def _print_cells(cells: Sequence[CellPreview], operation: RunSweep) -> None:
    def estimate(cell: CellPreview, text: str) -> str:
        if not cell["to_run"] or not text:
            return ""
        return text if cell["estimate_basis"] == "cell" else f"~{text}"

    rows = [
        [
            cell["samples"],
            cell["invalid"] or "",
            cell["done"],
            cell["to_run"],
            estimate(cell, "" if cell["estimated_tokens"] is None else f"{cell['estimated_tokens']:,}"),
            estimate(cell, tables.dollars(cell["estimated_cost"])),
        ]
        for cell in cells
    ]
    headings = ["episodes", "invalid", "done", "to run", "tokens left", "cost left"]
    tables.show(cell_tables.table([(cell["model_name"], cell["axes"]) for cell in cells], headings, rows), "")
    images = sorted({name for cell in cells for name in cell["images"]})
    planned, to_run = (sum(cell[count] for cell in cells) for count in ("samples", "to_run"))
    tables.show(f"Cells: {len(cells):,}. Episodes: {planned:,}, of which {to_run:,} to run. Images: {len(images):,}.")
    if images:
        tables.show(f"Images: {first_few(images, _MAX_NAMES_LISTED)}.")
    if substitutes := {name: source for cell in cells for name, source in cell["substitutes"].items()}:
        pairs = [f"{source} for {name}" for name, source in substitutes.items()]
        tables.show(f"Substitutes: {first_few(pairs, _MAX_NAMES_LISTED)}.")
    tables.show(*_estimate_lines([cell for cell in cells if cell["to_run"]], operation))


def _estimate_lines(cells: Sequence[CellPreview], operation: RunSweep) -> list[str]:
    """Say what the cells that have episodes left will take in all, and on what that estimate rests."""
    estimated = [cell for cell in cells if cell["estimated_tokens"] is not None]
    if not estimated:
        return (
            ["To estimate the cost, first run a few episodes of each cell, with --pilot 3."]
            if operation.prices and cells
            else []
        )
    tokens = sum(cell["estimated_tokens"] or 0 for cell in estimated)
    unpriced = sorted({cell["model"] for cell in estimated if cell["estimated_cost"] is None})
    cost = "" if unpriced else f" and {tables.dollars(sum(cell['estimated_cost'] or 0 for cell in estimated))}"
    lines = [f"The rest will take about {tokens:,} tokens{cost}."]
    if unknown_cells := len(cells) - len(estimated):
        lines.append(f"That leaves out {unknown_cells:,} of the cells, since the folder has no episode of their task.")
    if own := [cell["estimate_episodes"] for cell in estimated if cell["estimate_basis"] == "cell"]:
        lines.append(f"A cell's estimate is the mean of its finished episodes, of which it has at least {min(own):,}.")
    if len(own) < len(estimated):
        lines.append("A ~ marks an estimate from other cells, which may be far off. --pilot 3 measures every cell.")
    if unpriced:
        lines.append(f"For the cost, give --model-cost-config the prices of {first_few(unpriced, _MAX_NAMES_LISTED)}.")
    return lines


def show_request(operation: RunSweep, wanted: str, prints_json: bool) -> None:
    """Print the first request of the first valid row, in the first cell that `wanted` describes."""
    planned = _plan(operation)
    cell = _chosen_cell(Manifest(planned.folder, planned.plan).plan.cells, wanted)
    row = next((row for row in cell.rows if not row.invalid), None)
    if row is None:
        raise InputError(f"Every row of the cell {cell.title} is invalid, so it sends no request.")
    with contextlib.redirect_stdout(sys.stderr):
        request = first_request.find(cell, row, before_vm=lambda: _prepare_vm(operation.settings, cell))
    if prints_json:
        click.echo(json.dumps({"cell": cell.id, "sample": row.sample.id, **_as_data(request)}, indent=2))
    else:
        click.echo(printable(f"The first request of the cell {cell.title}, for sample {row.sample.id}:\n"))
        click.echo(printable(_as_text(request)))


def _chosen_cell(cells: Sequence[Cell], wanted: str) -> Cell:
    """Return the first cell that has the values in `AXIS=NAME,...`, or whose id begins with the text."""
    if "=" not in wanted:
        if matching := [cell for cell in cells if cell.id.startswith(wanted)]:
            return matching[0]
        raise InputError(f"No cell's id begins with {wanted}. Name a cell by its values, as in model=NAME,AXIS=NAME.")
    for pair in flag_values.split_pairs(wanted):
        axis, _, name = (part.strip() for part in pair.partition("="))
        names = [{"model": cell.names.model, **cell.names.axes} for cell in cells]
        if not any(axis in each for each in names):
            raise unknown("axis", axis, {known for each in names for known in each})
        cells = [cell for cell, each in zip(cells, names, strict=True) if each.get(axis) == name]
        if not cells:
            raise unknown(f"value of {axis}:", name, {each[axis] for each in names if axis in each})
    return cells[0]


def _prepare_vm(settings: Settings, cell: Cell) -> None:
    """Give the sweep's settings to the `vm` sandbox, which reads them from the environment outside a sweep."""
    click.echo("The episode uses its sandbox before its first request, so a VM is started on this machine.", err=True)
    variables = {
        "ALLOW_EMULATION": "1" if settings.allow_emulation else None,
        "NETWORK": cell.spec.network,
        "BUILD_NETWORK": joined(settings.build_network),
        "PASS_ENV": joined(settings.pass_env),
        "ALLOW_MOUNTS": os.pathsep.join(map(str, host_paths.allowed_folders(settings.allow_mounts))),
        "IMAGES": joined([*filter(None, [os.environ.get("VMSWEEP_IMAGES")]), *settings.substitutes]),
        "IMAGE_SOURCE": joined(settings.image_source),
        "VM_LIMITS": joined([f"{name}={value}" for name, value in settings.vm_limits.items()]),
    }
    os.environ.update({f"VMSWEEP_{name}": value for name, value in variables.items() if value})


def _as_data(request: BeforeModelGenerate) -> dict[str, object]:
    config = {name: value for name, value in as_json(request.config).items() if name not in CONNECTION_SETTINGS}
    return {
        "model": request.model_name,
        "settings": config,
        "messages": [
            {name: value for name, value in each.items() if name not in ("id", "source")}
            for each in as_json(request.input)
        ],
        "tools": as_json(request.tools),
        "tool_choice": as_json(request.tool_choice),
    }


def _as_text(request: BeforeModelGenerate) -> str:
    data = _as_data(request)
    sections = [("model", request.model_name), ("settings", json.dumps(data["settings"], ensure_ascii=False))]
    for message in request.input:
        parts = [message.content] if isinstance(message.content, str) else message.content
        texts = [each if isinstance(each, str) else getattr(each, "text", f"<{each.type}>") for each in parts]
        sections.append((message.role, as_json("\n".join(texts))))
    for tool in as_json(request.tools):
        sections.append(
            (
                f"tool {tool['name']}",
                f"{tool['description']}\n{json.dumps(tool['parameters'], indent=2, ensure_ascii=False)}",
            )
        )
    return "\n\n".join(f"[{heading}]\n{text}" for heading, text in sections)
