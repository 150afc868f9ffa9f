"""Read and write manifest.json, which lists a sweep's cells and the images and packages that they were run with."""

import json
import platform
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vmsweep.common import atomic, paths
from vmsweep.common.errors import InputError
from vmsweep.driver.board import cohorts
from vmsweep.driver.folder import resume, stored_plans
from vmsweep.driver.folder.resume import USE_ANOTHER_FOLDER
from vmsweep.driver.plan import stored_limits
from vmsweep.driver.plan.cells import Cell, CellNames, Plan
from vmsweep.driver.plan.hashes import named_files
from vmsweep.records import events
from vmsweep.records.jobs import NodeFacts
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.stack import Stack
from vmsweep.vm_images.images import source_choice

FORMAT = 2
SPARE_BYTES = 128 << 20
"""With less free disk space than this, no episode is started, so that the running ones can still be stored."""
_SLUG_LENGTH = 60
_SWEEP_FILES = ("logs", "store", "changes", "results.json", "events.jsonl")


def package_versions() -> dict[str, str]:
    names = ("vmsweep", "inspect-ai", "ray", "openai", "anthropic")
    return {"python": platform.python_version()} | {name: version(name) for name in names}


def log_name(cell: Cell) -> str:
    """Return the path of a new cell's Inspect log, relative to the sweep's folder."""
    parts = [slug(text) for text in (cell.name, cell.names.model, _for_file_name(cell), cell.id)]
    return "logs/" + "_".join(filter(None, parts)) + ".eval"


def _for_file_name(cell: Cell) -> str:
    """Return the cell's label or, if that would be cut short, only the names of its values."""
    return cell.label if len(cell.label) <= _SLUG_LENGTH else " ".join(cell.names.axes.values())


def slug(text: str) -> str:
    """Reduce a text to at most 60 letters, digits and hyphens, for use in a file's name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:_SLUG_LENGTH].strip("-")


def read_manifest(folder: Path, advice: str = "") -> dict[str, Any]:
    """Return the contents of a folder's manifest. If the file is damaged, `advice` ends the error's message."""
    try:
        data = dict(json.loads((folder / "manifest.json").read_bytes()))
        if data["format"] > FORMAT:
            raise InputError(f"{folder} was written by a later vmsweep (format {data['format']}). Upgrade vmsweep.")
        return data | {"cells": list(data["cells"])}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} is not a sweep's folder: it has no manifest.json.") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{folder / 'manifest.json'} is damaged, or is not vmsweep's.{advice}") from None


class Manifest:
    """A plan, merged with the cells that its folder already holds.

    The constructor raises `InputError` if the plan would mix something that has changed into a stored cell. Nothing is
    written until `write` is called.
    """

    def __init__(self, folder: Path, plan: Plan, validated: bool = True) -> None:
        self._path = folder / "manifest.json"
        self._data = self._read()
        cells = {cell["id"]: cell for cell in self._data["cells"]}
        fitted = resume.fit(plan, folder, self._data["cells"])
        stacks = stored_limits.applied(fitted.plan.stacks, stored_limits.of_manifest(self._data), folder)
        stored_limits.record(self._data, stacks)
        self.plan = replace(fitted.plan, stacks=source_choice.as_begun(stacks, self._data, folder))
        """This is the plan to run. Each of its cells that the folder holds has its stored id and rows."""
        self.notes = fitted.notes
        for cell in self.plan.cells:
            entry = _cell_entry(cell) | {"validated": validated}
            if cell.id in cells:
                stored = cells[cell.id]
                entry["log"] = stored["log"]
                if (begun := stored.get("begun_at_version", stored["task_version"])) != entry["task_version"]:
                    entry["begun_at_version"] = begun
            cells[cell.id] = entry
        if any("begun_at_version" in cells[cell.id] for cell in self.plan.cells):
            self.notes.append(
                f"{folder} was begun with an earlier version of its task. The changelog says what differs."
            )
        _rename_left_out(cells, self.plan)
        self._data["cells"] = list(cells.values())
        self._cells = cells

    def _read(self) -> dict[str, Any]:
        folder = self._path.parent
        if not self._path.exists():
            for name in _SWEEP_FILES:
                if (folder / name).exists():
                    raise InputError(f"{folder} is not a sweep's folder, yet holds {name}. {USE_ANOTHER_FOLDER}")
            return {"format": FORMAT, "created": events.now(), "accelerator": None, "images": {}, "cells": []}
        return read_manifest(folder, f" {USE_ANOTHER_FOLDER}")

    @property
    def images(self) -> Mapping[str, str]:
        """Return the digest of each image that an earlier run has pinned, by the image's name."""
        return dict(self._data["images"])

    def pin_agents(self, resolve: Callable[[WantedAgent], AgentProgram]) -> None:
        """Give each cell of `plan` the programs of its coding agents. `resolve` finds one that the folder lacks."""
        cells = []
        for cell in self.plan.cells:
            programs = {}
            for wanted in cell.source.needs.agents if cell.source and cell.stacks else ():
                pinned = self._data.setdefault("agents", {})
                if str(wanted) not in pinned:
                    pinned[str(wanted)] = resolve(wanted).model_dump()
                programs[wanted] = AgentProgram.model_validate(pinned[str(wanted)])
            if programs:
                self._cells[cell.id]["agents"] = {each.name: each.version for each in programs.values()}
            cells.append(cell.with_agents(programs) if programs else cell)
        self.plan = replace(self.plan, cells=cells)

    @property
    def entries(self) -> list[dict[str, Any]]:
        """Return the entry of each cell, whether it is stored, planned or both."""
        return list(self._cells.values())

    def log(self, cell: Cell) -> str:
        """Return the path of a cell's Inspect log, relative to the sweep's folder."""
        return str(self._cells[cell.id]["log"])

    def write(self, stacks: Mapping[str, Stack], nodes: Sequence[NodeFacts]) -> None:
        """Record the stacks' images and the nodes' accelerator, and save. Refuse an image whose digest has changed."""
        data = self._data
        for stack in stacks.values():
            for name, digest in stack.digests.items():
                before = data["images"].setdefault(name, digest)
                if before != digest:
                    raise InputError(
                        f"{self._path.parent} was run with {name} at {before}, and it is now {digest}. "
                        f"{USE_ANOTHER_FOLDER}"
                    )
        source_choice.record(data, stacks)
        for node in nodes:
            # One emulated node makes the whole sweep an emulated one.
            if node.accelerator and data["accelerator"] != "emulation":
                data |= {"accelerator": node.accelerator, "time_factor": node.time_factor}
        atomic.write_json(self._path, data | {"format": FORMAT, "packages": package_versions()})

    def forget_written_files(self) -> None:
        """Stop comparing the files that change while the sweep runs. They are the task's output, and not its input."""
        files = [file for cell in self.plan.cells for file in self._cells[cell.id]["files"].values() if file["digest"]]
        digests = {path: named_files.digest(paths.on_node(path)) for path in {file["path"] for file in files}}
        written = [file for file in files if digests[file["path"]] not in (None, file["digest"])]
        for file in written:
            file["digest"] = None
        if written:
            self.write({}, [])

    def add_node(self, node: NodeFacts) -> None:
        """Mark the sweep as an emulated one if a node that joins it uses emulation."""
        if node.accelerator == "emulation" and self._data["accelerator"] != "emulation":
            self.write({}, [node])


def _rename_left_out(entries: dict[str, dict[str, Any]], plan: Plan) -> None:
    """Make each name mean one value throughout the folder, also in the stored cells that the plan has left out."""
    latest: dict[str, dict[str, str]] = defaultdict(dict)
    for names in (cell.names for cell in plan.cells):
        for axis, hash in names.hashes.items():
            latest[axis][hash] = names.model if axis == "model" else names.axes[axis]
    for id in entries.keys() - {cell.id for cell in plan.cells}:
        if "value_hashes" in entries[id]:
            entries[id] |= CellNames.of_entry(entries[id]).agreeing_with(latest).as_entry()


def _cell_entry(cell: Cell) -> dict[str, Any]:
    spec = cell.header.eval
    return {
        "id": cell.id,
        **cell.identity.given,
        "files": {text: file.model_dump() for text, file in sorted(cell.identity.files.items())},
        "service": cell.identity.service,
        "board": cell.board and (cell.family or cohorts.family(cell.identity.portable(), cell.board)),
        "scripted": cell.scripted,
        "task_version": spec.task_version,
        "solver": cell.behaviour_hash,
        "epochs": cell.epochs,
        **cell.names.as_entry(),
        "log": log_name(cell),
        "plan": stored_plans.file(cell),
        "data": {
            "name": spec.dataset.name,
            "location": spec.dataset.location,
            "revision": (spec.metadata or {}).get("data_revision"),
        },
        "rows": {str(row.sample.id): row.hash for row in cell.rows},
    }
