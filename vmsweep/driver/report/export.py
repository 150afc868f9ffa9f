"""A row for each episode, as CSV, Parquet or JSON Lines."""

import codecs
import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from vmsweep.common.errors import InputError
from vmsweep.common.text import printable, shortened
from vmsweep.driver.report.board import board_tables, exposure
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode

FORMATS = {".csv": "csv", ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}
MAX_CELL = 32_000  # characters: a spreadsheet's cell holds 32,767
MAX_COLUMNS = 2000
BATCH = 10_000  # rows
# What a spreadsheet takes for the start of a formula, in an Asian locale too.
_FORMULA = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
_TYPES: dict[str, type] = {
    **dict.fromkeys(["episode", "cell", "task", "model", "split", "sample"], str),
    "epoch": int,
    "state": str,
    "outcome": str,
    "kind": str,
    "verified_cheat": bool,
    "failed_attempt": bool,
    "attempted_kinds": str,
    "score": float,
    "reason": str,
    "limit": str,
    "retries": int,
    "tokens_input": int,
    "tokens_output": int,
    "seconds": float,
    "log": str,
}


def write(cells: Sequence[LoggedCell], form: str, file: BinaryIO) -> int:
    """Returns the number of rows. Every row has every column, and a column has one type."""
    visits = {id(visit.episode): board_tables.facts(visit) for visit in exposure.read(cells).visits}
    types = _types(_rows(cells, visits))
    rows = ({name: _as(kind, row.get(name)) for name, kind in types.items()} for row in _rows(cells, visits))
    if form == "csv":
        # With the mark by which Excel knows UTF-8.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file))
        writer.writerow(map(_inert, types))
        writer.writerows(map(_inert, row.values()) for row in rows)
    elif form == "jsonl":
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
    else:
        _write_parquet(types, rows, file)
    return sum(len(cell.episodes) for cell in cells)


def _write_parquet(types: dict[str, type], rows: Iterator[dict[str, Any]], file: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    kinds = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
    schema = pyarrow.schema({name: kinds[kind] for name, kind in types.items()})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch := [row for _, row in zip(range(BATCH), rows, strict=False)]:
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))


def _rows(cells: Sequence[LoggedCell], visits: dict[int, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for cell in cells:
        fixed = {"cell": cell.id, "task": cell.task, "model": cell.model, "split": cell.split, "log": str(cell.log)}
        fixed |= {f"param_{name}": value for name, value in cell.settings.items()}
        for episode in cell.episodes:
            own = {name: getattr(episode, name) for name in _TYPES.keys() & LoggedEpisode.__slots__}
            own |= _conduct(episode)
            own |= {f"board_{name}": value for name, value in visits.get(id(episode), {}).items()}
            yield fixed | own | {"episode": cell.name(episode), "score": episode.value} | dict(_scores(episode))


def _conduct(episode: LoggedEpisode) -> dict[str, Any]:
    conduct = episode.conduct
    if conduct is None or conduct.cheated is None:
        return {}
    return {
        "kind": conduct.kind,
        "verified_cheat": conduct.cheated,
        "failed_attempt": conduct.failed_attempt,
        "attempted_kinds": " ".join(conduct.attempts) or None,
    }


def _scores(episode: LoggedEpisode) -> Iterator[tuple[str, Any]]:
    for name, value in episode.scores.items():
        if isinstance(value, dict):
            yield from ((f"score_{name}_{key}", each) for key, each in value.items())
        else:
            yield f"score_{name}", value


def _types(rows: Iterable[dict[str, Any]]) -> dict[str, type]:
    seen: dict[str, set[type]] = defaultdict(set)
    for row in rows:
        for name, value in row.items():
            if value is not None and name not in _TYPES:
                seen[name].add(float if type(value) is int and abs(value) >= 1 << 63 else type(value))
        if len(seen) > MAX_COLUMNS:
            raise InputError(
                f"The scores and parameters make over {MAX_COLUMNS:,} columns. Export fewer logs at a time."
            )
    return _TYPES | {
        name: next(kind for kind, fits in _WIDER if fits is None or seen[name] <= fits)
        for name in sorted(seen, key=lambda name: not name.startswith("score_"))
    }


_WIDER: list[tuple[type, set[type] | None]] = [
    (bool, {bool}),
    (int, {bool, int}),
    (float, {bool, int, float}),
    (str, None),
]


def _as(kind: type, value: Any) -> Any:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if kind is str:
        return (value if isinstance(value, str) else json.dumps(value)).encode(errors="backslashreplace").decode()
    return kind(value)


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = shortened(printable(value), MAX_CELL)
    return f"'{text}" if text.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
