"""Say what has changed since a cell was stored. The manifest has only hashes, so this reads what was run."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from inspect_ai.log import resolve_sample_attachments

from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.identity import Difference, as_json, compare
from vmsweep.records.episode_ids import EpisodeKey

_SHOWN = 3  # differences


def in_row(folder: Path, cell: Cell, id: str) -> str:
    store, now = AttemptStore(folder, mend=False), next(row.sample for row in cell.rows if str(row.sample.id) == id)
    attempts = (each for epoch in range(1, cell.epochs + 1) for each in store.attempts(EpisodeKey(cell.id, id, epoch)))
    if not (ran := next((each for each in attempts if each.is_episode and each.has_sample), None)):
        return ""
    sample = resolve_sample_attachments(store.sample(ran), "full")
    before = next((event.sample for event in sample.events if event.event == "sample_init"), None) or sample
    fields = ("input", "target", "choices", "metadata", "setup")
    old, new = ({name: as_json(getattr(each, name)) for name in fields} for each in (before, now))
    return listed(compare(old, new)) or ": its files or sandbox differ"


def listed(found: Iterable[Difference]) -> str:
    """Put the first few differences into words that can end a sentence."""
    text = "; ".join(map(str, itertools.islice(found, _SHOWN)))
    return text and f": {text}"
