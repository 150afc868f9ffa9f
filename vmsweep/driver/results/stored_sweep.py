"""A sweep opened from its folder alone."""

from collections.abc import Iterator
from pathlib import Path

from inspect_ai.log import EvalSample

from vmsweep.common.errors import InputError, unknown
from vmsweep.contracts.workspace import MAX_CHANGES_BYTES
from vmsweep.driver.folder import added_scorers, status, stored_plans
from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.folder.manifest import read_manifest
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.progress import CellProgress, Progress
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.records import episode_ids
from vmsweep.records.sandbox.sample_record import STORE_KEY, SandboxRecord

LISTED = 12
_NOT_SCORED = {"missing": "it has not finished", "invalid": "its row is invalid", "error": "it ended in an error"}
_WHY_NOT = {
    None: "its files were not kept",
    "too_large": f"its file changes were too large to keep (over {MAX_CHANGES_BYTES >> 20} MiB compressed, 1 GiB, "
    "200,000 files, or a minute's packing)",
    "lost": "its files could not be taken, as when the sandbox is broken",
}


class StoredSweep:
    def __init__(self, folder: Path, mend: bool = False) -> None:
        """`mend`: as for the store."""
        self.folder, self.manifest = folder, read_manifest(folder)
        self._entries = {entry["id"]: entry for entry in self.manifest["cells"]}
        self.cells = [stored_plans.read(folder, entry) for entry in self._entries.values()]
        self.store = AttemptStore(folder, mend)
        self.added = added_scorers.read(folder)
        self._findings = {True: RowFindings(folder, self.manifest["images"]), False: RowFindings(folder, None)}

    def episodes(self, cell: Cell) -> CellEpisodes:
        findings = self._findings[self._entries[cell.id]["validated"]]
        return CellEpisodes(cell, self.store, findings, self.added)

    def log(self, cell: Cell) -> str:
        return str(self._entries[cell.id]["log"])

    def progress(self) -> Progress:
        """With what results.json takes from a run's."""
        earlier, cells = {each["cell"]: each for each in status.earlier_results(self.folder)}, {}
        for cell in self.cells:
            episodes, result = self.episodes(cell), earlier.get(cell.id, {})
            costs = [a.cost for each in episodes for a in episodes.attempts(*each) if a.cost is not None]
            cost = result.get("cost", sum(costs) if costs else None)
            cells[cell.id] = CellProgress(cell.spec.model, cell.label, 0, cost=cost, stopped=result.get("stopped"))
        return Progress(cells)

    def restoration(self, episode: str) -> tuple[str, bytes | None]:
        """The key of an episode's stored sandbox, and its final files."""
        cell, row, epoch = self._find(episode)
        name, episodes = episode_ids.name(cell.id, row.sample.id, epoch), self.episodes(cell)
        why = _NOT_SCORED.get(episodes.state(row, epoch))
        if why or (why := why_not_restorable(row, sample := episodes.sample(row, epoch))):
            raise InputError(f"The episode {name} cannot be restored: {why}.")
        return row.stack or "", self.store.files(cell.key(row, epoch), sample)

    def _find(self, text: str) -> tuple[Cell, Row, int]:
        found = list(self._matching(text))
        if not found:
            samples = {str(row.sample.id) for cell in self.cells for row in cell.rows}
            raise InputError(f"{unknown('episode', text, samples)} An episode is {episode_ids.FORMS}.")
        if len(found) > 1:
            lines = [f"  {episode_ids.name(c.id, row.sample.id, epoch)}  {c.title}" for c, row, epoch in found[:LISTED]]
            more = [f"  and {len(found) - LISTED} more"] * (len(found) > LISTED)
            raise InputError("\n".join([f"{text} could be any of these episodes. Give one:", *lines, *more]))
        return found[0]

    def _matching(self, text: str) -> Iterator[tuple[Cell, Row, int]]:
        for prefix, sample, epoch in episode_ids.readings(text):
            found = [
                (cell, row, number)
                for cell in self.cells
                for row in (cell.rows if cell.id.startswith(prefix) else [])
                if str(row.sample.id) == sample
                for number in range(1, cell.epochs + 1)
                if epoch in (None, number)
            ]
            if found:
                yield from found
                return


def why_not_restorable(row: Row, sample: EvalSample) -> str | None:
    if STORE_KEY not in sample.store and not row.stack:
        return "it had no sandbox"
    state = SandboxRecord.model_validate(sample.store[STORE_KEY]).files if STORE_KEY in sample.store else None
    return _WHY_NOT.get(state) or (None if row.stack else "the folder has lost the description of its sandbox")
