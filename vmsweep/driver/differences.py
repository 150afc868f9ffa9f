"""Say what has changed since a cell was stored. The manifest has only hashes, so this reads what was run."""

import itertools
import json
import operator
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inspect_ai.log import read_eval_log

from vmsweep.driver.plan import Cell, as_json
from vmsweep.driver.store import Store

_SHOWN = 3  # differences
_CONTEXT = 40  # characters on each side of one


def in_solver(log: Path, cell: Cell) -> str:
    try:
        before = read_eval_log(log, header_only=True).plan
    except (OSError, ValueError, KeyError, zipfile.BadZipFile):
        return ""
    return _listed(_compare("plan", as_json(before), as_json(cell.header.plan)))


def in_row(folder: Path, cell: Cell, id: str) -> str:
    store, now = Store(folder), next(row.sample for row in cell.rows if str(row.sample.id) == id)
    attempts = (each for epoch in range(1, cell.epochs + 1) for each in store.attempts((cell.id, id, epoch)))
    if not (ran := next((each for each in attempts if each.kind == "episode" and each.has_sample), None)):
        return ""
    sample = store.sample(ran)
    before = next((event.sample for event in sample.events if event.event == "sample_init"), None) or sample
    fields = ("input", "target", "choices", "metadata", "setup")
    old, new = ({name: as_json(getattr(each, name)) for name in fields} for each in (before, now))
    return _listed(_compare("", old, new, sample.attachments)) or ": its files or sandbox differ"


def _compare(path: str, old: Any, new: Any, attachments: dict[str, str] | None = None) -> Iterator[str]:
    if isinstance(old, str):
        old = (attachments or {}).get(old.removeprefix("attachment://"), old)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in (name for name in old | new if not (name == "id" and "role" in old)):  # a message's is random
            yield from _compare(f"{path}.{name}".lstrip("."), old.get(name), new.get(name), attachments)
    elif (old or new) and old != new:
        old, new = (value if isinstance(value, str) else json.dumps(value) for value in (old, new))
        same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, old, new)))
        first = max(0, same - _CONTEXT)
        yield f"{path} was {old[first : first + 2 * _CONTEXT]!r}, and is {new[first : first + 2 * _CONTEXT]!r}"


def _listed(found: Iterator[str]) -> str:
    text = "; ".join(itertools.islice(found, _SHOWN))
    return text and f": {text}"
