"""Fit a plan to the cells that a sweep's folder holds, so that no episode is run twice or mixed with unlike ones."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalLog

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.contracts import splits
from vmsweep.contracts.grader import GradedTask
from vmsweep.driver.board import cohorts
from vmsweep.driver.folder import row_diff, stored_plans
from vmsweep.driver.plan import format_1, identity, named_files, pairing, row_hashes, task_refs
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.identity import Difference
from vmsweep.driver.plan.named_files import NamedFile
from vmsweep.driver.plan.rows import Row
from vmsweep.inspect_api import base_urls
from vmsweep.tasks import catalog

ELSEWHERE = "Use another --out."
SLIGHT = 2  # differences, up to which a new cell is said to resemble a stored one
MAX_NOTES = 5
MAX_COMPARED = 50  # new cells, for the notes


@dataclass(frozen=True)
class Fitted:
    plan: Plan
    """The plan, in which each cell that the folder holds has its stored id and rows."""
    notes: list[str]
    """What the user should know about the cells that would be added."""


class StoredCell:
    """An entry of the manifest."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self.folder, self.entry = folder, entry
        self.id: str = entry["id"]
        self.settings: dict[str, Any] = identity.as_json({name: entry[name] for name in identity.SETTINGS})
        self.files = {text: NamedFile(**file) for text, file in entry.get("files", {}).items()}
        if "files" not in entry:  # format 1 did not record them, so they are taken as they are today
            task_file = task_refs.file_of(entry["task"])
            folders = [task_file.absolute().parent, Path.cwd()] if task_file else [Path.cwd()]
            self.settings["params"] |= format_1.omitted_parameters(entry, self.header)
            self.files = named_files.find(self.settings, folders)
        self._service: str | None = entry.get("service") or base_urls.digest(entry["model_base_url"])
        self._file_relation = functools.cache(named_files.relation)  # it may compare whole folders

    @functools.cached_property
    def header(self) -> EvalLog | None:
        return stored_plans.header(self.folder, self.entry)

    def differences(self, cell: Cell) -> tuple[list[Difference], bool]:
        """List the settings in which the cell differs from this one. Also tell whether that assumes a file's move."""
        found, moved = [], False
        for each in identity.compare(cell.identity.with_defaults(self.settings), cell.identity.with_defaults()):
            relation = self._relation(each, cell)
            moved |= relation == "moved"
            if relation == "other":
                found.append(each)
        return found, moved

    def _relation(self, difference: Difference, cell: Cell) -> str:
        old, new = difference.old, difference.new
        if difference.path == ("model_base_url",):  # the environment may have given one of the two
            return "same" if self._service and self._service == cell.identity.service else "other"
        if difference.path == ("network",) and new == "none" and format_1.network_came_from_parameter(self.entry):
            return "same"  # The command is the same one, so `resume` asks for the flag, and nothing is paid for twice.
        if isinstance(old, str) and isinstance(new, float):
            with contextlib.suppress(ValueError):  # format 1 stored a number that was typed as 1e-05 as text
                return "same" if float(old) == new else "other"
        if not (isinstance(old, str) and isinstance(new, str)):
            return "other"
        old_file = self.files.get(old) or cell.identity.default_files.get(old)  # format 1 recorded no default's file
        relation = self._file_relation(old, old_file, cell.identity.files.get(new))
        # The rows confirm a move, and they show nothing of a model's folder: every checkpoint may be named `final`.
        return "other" if relation == "moved" and difference.path[0] == "model_args" else relation

    def resume(self, cell: Cell) -> Cell:
        """Give the cell this one's id and rows. Raise `InputError` if its episodes would be unlike the stored ones."""
        entry, spec = self.entry, cell.header.eval
        holds = f"{self.folder} already holds {entry['task']} with {entry['model']}"
        continued = cell.task.continues if isinstance(cell.task, GradedTask) else []
        if entry["task_version"] not in (spec.task_version, *continued):
            raise InputError(f"{holds} at task version {entry['task_version']}, not {spec.task_version}. {ELSEWHERE}")
        if entry["network"] != cell.spec.network:
            raise InputError(
                f"{holds}, run with the network {entry['network']}. A parameter of your own task does not open the "
                f"network, so add --network {entry['network']} to go on with it."
            )
        if entry["solver"] != cell.behaviour_hash:
            self._require_same_behaviour(cell, holds)
        if entry["epochs"] > cell.epochs:
            raise InputError(f"{holds} over {entry['epochs']} epochs. Ask for at least as many, or use another --out.")
        cell = replace(cell, id=self.id, family=self.family(cell))
        cell = cell.with_rows(self.rows_for(cell, is_same_cell=True) or self._refuse_rows(cell, holds))
        return replace(cell, identity=replace(cell.identity, files=self._unchanged_files(cell, holds)))

    def family(self, cell: Cell) -> str | None:
        """Return the name under which this cell's episodes share a message board, which `cell` tells the terms of."""
        if not cell.board:
            return None
        given = {name: self.entry[name] for name in identity.SETTINGS}
        return self.entry.get("board") or cohorts.family(given, cell.board)

    def _require_same_behaviour(self, cell: Cell, holds: str) -> None:
        changed = []
        if self.header:
            old = identity.behaviour(self.header, with_scorers=not cell.grader)
            changed = [each for each in identity.compare(old, cell.behaviour) if self._relation(each, cell) == "other"]
            if not changed:
                return
        elif self.entry["solver"] == format_1.solver_hash(cell.header.plan):
            return
        what = "prompts, solvers or generation settings"
        advice = ELSEWHERE
        if changed and changed[0].path[0] == "limits":
            what = "limits"
        elif changed and changed[0].path[0] == "scorers":
            what, advice = "scorers", "Add a scorer with `vmsweep score`, or use another --out."
        raise InputError(f"{holds}, run with other {what}{row_diff.listed(changed)}. {advice}")

    def rows_for(self, cell: Cell, is_same_cell: bool) -> list[Row] | None:
        """Return rows for the cell that include all of this one's, or None if the cell's task does not have them."""
        stored, now = self.entry["rows"], {str(row.sample.id): row for row in cell.rows}
        if all(id in now and pairing.has_hash(now[id], hash) for id, hash in stored.items()):
            return [replace(row, hash=stored.get(id, row.hash)) for id, row in now.items()]
        source = cell.source
        if not source or len(cell.rows) < len(stored) or not self._chose_rows_like(cell):
            return None

        def may_copy() -> bool:
            varies = source.unseeded_variation if is_same_cell else source.variation
            # A copy has been through JSON, so it is the same sample only if the task's metadata is plain data.
            return varies.contents and all(row_hashes.is_plain(row.sample.metadata) for row in cell.rows)

        pins = [
            pairing.Pin.of(sample, stored[str(sample.id)]) for sample in stored_plans.samples(self.folder, self.entry)
        ]
        return pairing.follow(source, pins, cell.rows, may_copy) if pins else None

    def problems_for(self, cell: Cell) -> list[Row]:
        """Return the cell's own version of this cell's problems, where the two have one task but other parameters."""
        leader = stored_plans.samples(self.folder, self.entry) if self._chose_rows_like(cell) else []
        if not leader or not cell.source:
            return cell.rows
        if cell.grader:
            return pairing.pair_splits(cell.source, cell.rows, leader)
        return pairing.pair_parameters(cell.source, cell.rows, leader, cell.source)

    def _chose_rows_like(self, cell: Cell) -> bool:
        """Tell whether the command asks for the rows that it asked for before, or for more from the start."""
        if not self.header:
            return False
        old, new = self.header.eval, cell.header.eval
        row_parameters = catalog.rules_for(cell.spec.task).row_parameters
        from_the_start = all(isinstance(spec.config.limit, int | None) for spec in (old, new))
        return (
            (from_the_start or old.config.limit == new.config.limit)
            and old.config.sample_id == new.config.sample_id
            and all(old.task_args.get(name) == new.task_args.get(name) for name in row_parameters)
        )

    def _refuse_rows(self, cell: Cell, holds: str) -> list[Row]:
        now = {str(row.sample.id): row for row in cell.rows}
        id = next(id for id, hash in self.entry["rows"].items() if id not in now or not pairing.has_hash(now[id], hash))
        if id not in now:
            raise InputError(f"{holds} on sample {id}, now left out. Include it, or use another --out.")
        what = row_diff.in_row(self.folder, cell, id)
        raise InputError(f"{holds}, and sample {id} or its sandbox has changed since{what}. {ELSEWHERE}")

    def _unchanged_files(self, cell: Cell, holds: str) -> dict[str, NamedFile]:
        """Refuse a file that has changed in a way that the rows do not show, as a prompt that a solver reads can."""
        data, files, changed = cell.header.eval.dataset, dict(cell.identity.files), {}
        for text, new in cell.identity.files.items():
            known = (old for name, old in self.files.items() if self._file_relation(name, old, new) == "same")
            old = self.files.get(text) or next(known, None)
            if old is None and "files" in self.entry and text in named_files.texts(self.settings):
                old = new.model_copy(update={"digest": None})  # the task has made it since
            if old is None or old.digest == new.digest or new.is_code or cell.grader:
                continue
            if old.digest is None:
                files[text] = new.model_copy(update={"digest": None})
            else:
                changed[new.path] = text
        others = [text for path, text in changed.items() if Path(path).name != Path(data.location or "").name]
        # If the data set has grown and only one file has changed, that file is taken to hold the data.
        has_grown = not self.header or self.header.eval.dataset.samples != data.samples
        if others and not (has_grown and len(changed) == 1):
            which = f"the file {others[0]} has" if len(others) == 1 else f"the files {', '.join(others)} have"
            raise InputError(f"{holds}, and {which} changed since. Undo that, or use another --out.")
        return files


def match(plan: Plan, stored: Sequence[StoredCell]) -> dict[int, StoredCell]:
    """Find the stored cell that each of the plan's cells is, if any. The result's keys are places in `plan.cells`."""
    left = {each.id: each for each in stored}
    as_spelt = {_spelling(each.settings): each for each in stored}
    found = {}
    # A folder of format 1 can hold one cell twice, under two spellings. Each spelling then keeps its own.
    for place, cell in enumerate(plan.cells):
        if same := as_spelt.get(_spelling(cell.identity.given)):
            found[place] = left.pop(same.id)
    by_model: dict[str, list[StoredCell]] = defaultdict(list)
    for each in left.values():
        by_model[each.settings["model"]].append(each)
    for place, cell in enumerate(plan.cells):
        if place not in found and (same := _best_match(cell, by_model[cell.spec.model])):
            found[place] = same
            by_model[cell.spec.model].remove(same)
    return found


def _spelling(settings: dict[str, Any]) -> str:
    return fingerprint(settings)


def _best_match(cell: Cell, candidates: Sequence[StoredCell]) -> StoredCell | None:
    alike = [(each, moved) for each in candidates for found, moved in [each.differences(cell)] if not found]
    for each, moved in sorted(alike, key=lambda pair: pair[1]):
        with contextlib.suppress(InputError):
            if moved:
                each.resume(cell)
            return each
    return None


def fit(plan: Plan, folder: Path, entries: Sequence[dict[str, Any]]) -> Fitted:
    """Raise `InputError` if the plan would mix something that has changed into a cell that the folder holds."""
    stored = [StoredCell(folder, entry) for entry in entries]
    found, taken, cells = match(plan, stored), {each.id for each in stored}, []
    paired: dict[str, list[Row]] = {}  # so that new cells which have the same rows now keep the same rows
    for place, cell in enumerate(plan.cells):
        if place in found:
            cells.append(found[place].resume(cell))
        else:
            key = fingerprint([cell.spec.task, cell.identity.given["params"], [row.hash for row in cell.rows]])
            paired[key] = paired.get(key) or _paired_rows(cell, stored)
            cells.append(_add(cell.with_rows(paired[key]), stored, taken))
        taken.add(cells[-1].id)
    added = [cell for place, cell in enumerate(cells) if place not in found]
    # The stored cell that a new one resembles is most telling if the command has left that stored cell out.
    resumed = {each.id for each in found.values()}
    return Fitted(plan.with_cells(cells), notes(added, folder, sorted(stored, key=lambda each: each.id in resumed)))


def _paired_rows(cell: Cell, stored: Sequence[StoredCell]) -> list[Row]:
    """Return a new cell's rows, which are those of the stored cells that it is compared with."""
    leader = None
    for each in stored:
        paths = {found.path[:2] for found in each.differences(cell)[0] if found.path[0] in ("task", "params")}
        if not paths:
            rows = None if cell.grader else each.rows_for(cell, is_same_cell=False)
            return rows or each.problems_for(cell)
        if paths == {("params", splits.PARAMETER)} if cell.grader else ("task",) not in paths:
            leader = leader or each
    return leader.problems_for(cell) if leader else cell.rows


def _add(cell: Cell, stored: Sequence[StoredCell], taken: set[str]) -> Cell:
    """Name a new cell, and give it the message board of the stored cells that it is compared with."""
    cell = replace(cell, id=cell.identity.new_id(taken))
    for each in stored if cell.board else []:
        if cell.board and all(found.path[-1] in cell.board.across for found in each.differences(cell)[0]):
            return replace(cell, family=each.family(cell))
    return cell


def notes(added: Sequence[Cell], folder: Path, stored: Sequence[StoredCell]) -> list[str]:
    """Say how each cell that is new to `folder` differs from the first of the nearest stored cells."""
    told = list(_notes(added[:MAX_COMPARED], folder, stored))
    if len(told) > MAX_NOTES:
        told[MAX_NOTES:] = [f"In all, {len(added):,} cells would be added."]
    return told


def _notes(added: Sequence[Cell], folder: Path, stored: Sequence[StoredCell]) -> Iterator[str]:
    for cell in added if stored else []:
        found, nearest = min(((each.differences(cell)[0], each) for each in stored), key=lambda pair: len(pair[0]))
        if len(found) > SLIGHT:
            continue
        news = f"The cell {cell.title} is new to {folder}, so all its episodes are to be run."
        where = f" in {nearest.folder}" if nearest.folder != folder else ""
        if found or not where:
            what = row_diff.listed(found) or ": a file that it names has moved, and the task has changed"
            yield f"{news} It differs only slightly from the stored cell {nearest.id}{where}{what}."
            continue
        try:
            nearest.resume(cell)
        except InputError as refusal:
            yield f"{news} {str(refusal).removesuffix(ELSEWHERE).strip()}"
        else:
            yield f"{news} The stored cell {nearest.id}{where} has the same settings."
