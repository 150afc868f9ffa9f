"""Keep a copy of a sweep's folder up to date, sending only what has changed. Either end can be the source.

Files go in an order such that a copy that was cut short is a sweep that was stopped a little earlier.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from .wire import BATCH_BYTES, RpcRefused

PARTS = (
    *("bucket.json", "manifest.json", "plans", "scorers.json", "images", "validation", "board", "changes", "files"),
    *("store", "events.jsonl", "metrics", "logs", "exports", "results.json", "report.html", "validation.json"),
    *("driver.log", "status.json"),
)
GROWING = ("events.jsonl", "store/index.jsonl")
BLOCK = 1 << 20

Found = tuple[str, int, int]
"""A file's name, size, and time of change."""
Mark = tuple[int, int, str]
"""The start, length and digest of a stretch that the target has."""
Wanted = tuple[str, list[Mark]]
FilePiece = tuple[str, int | None, bytes, int | None]
"""A file's name; in its first piece, how much of the old copy stands; data; and in its last, its time of change."""


def is_immutable(name: str) -> bool:
    return name.startswith(("store/", "changes/", "files/", "images/")) and name not in GROWING


def number(name: str) -> int:
    """An attempt's, or 0."""
    last = name.rpartition(".")[2]
    return int(last) if name.startswith("store/") and last.isdecimal() else 0


def order(name: str) -> tuple[int, int]:
    return PARTS.index(name.partition("/")[0]), number(name)


def is_ours(name: str) -> bool:
    parts = name.split("/")
    return parts[0] in PARTS and all(part and part[0] != "." and "\0" not in part for part in parts)


class SyncedFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}
        self._settled: dict[str, int] = {}
        self._pieces: Iterator[FilePiece] = iter(())

    def scan(self) -> list[Found]:
        """What is new or changed since the last scan."""
        # Backwards, so that whatever a listed file depends on is already there when its own folder is read.
        found = {name: state for part in reversed(PARTS) for name, state in self._changed(part)}
        return [(name, *found[name]) for name in sorted(found, key=order)]

    def _changed(self, name: str) -> Iterator[tuple[str, tuple[int, int]]]:
        if name in self._seen and is_immutable(name):
            return
        path = self._folder / name
        try:
            status = path.stat()
        except FileNotFoundError:
            return
        if not path.is_dir():
            if self._seen.get(name) != (state := (status.st_size, status.st_mtime_ns)):
                self._seen[name] = state
                yield name, state
                if number(name) > 1:  # a folder that grows while it is read may show a file and not the one before
                    yield from self._changed(f"{name.rpartition('.')[0]}.{number(name) - 1}")
        elif self._settled.get(name) != status.st_mtime_ns:
            if is_immutable(name) and status.st_mtime < time.time() - 5:
                self._settled[name] = status.st_mtime_ns
            for child in os.listdir(path):
                if child[0] != ".":
                    yield from self._changed(f"{name}/{child}")

    def wanted(self, offered: Sequence[Found]) -> list[Wanted]:
        wanted: list[Wanted] = []
        for name, size, changed in offered:
            try:
                status = (path := self.path(name)).stat()
            except FileNotFoundError:
                wanted.append((name, []))
                continue
            if status.st_size != size or not (is_immutable(name) or status.st_mtime_ns == changed):
                # Of a file that only grows, the end is enough to go by.
                first = max(0, status.st_size - 4096) if name in GROWING else 0
                starts = range(first, status.st_size, BLOCK)
                with path.open("rb") as file:
                    wanted.append((name, [_mark(file, start, min(BLOCK, status.st_size - start)) for start in starts]))
        return wanted

    def start(self, wanted: Sequence[Wanted]) -> None:
        self._pieces = (piece for name, marks in wanted for piece in self._read(name, marks))

    def more(self) -> list[FilePiece]:
        batch, size = [], 0
        while size < BATCH_BYTES and (piece := next(self._pieces, None)):
            batch.append(piece)
            size += len(piece[2]) + 200
        return batch

    def _read(self, name: str, marks: Sequence[Mark]) -> Iterator[FilePiece]:
        # It stays open, since the driver may put another in its place.
        with contextlib.suppress(FileNotFoundError), self.path(name).open("rb") as file:
            status, offset = os.fstat(file.fileno()), 0
            for start, length, digest in marks:
                if _mark(file, start, length)[2] != digest:
                    break
                offset = start + length
            file.seek(offset)
            starts = range(offset, max(status.st_size, offset + 1), BATCH_BYTES)
            for start in starts:
                data = file.read(max(0, min(BATCH_BYTES, status.st_size - start)))
                yield (
                    name,
                    offset if start == offset else None,
                    data,
                    status.st_mtime_ns if start == starts[-1] else None,
                )

    def write(self, pieces: Sequence[FilePiece]) -> None:
        for name, kept, data, changed in pieces:
            path = self.path(name)
            draft = path if name in GROWING else path.with_name(f".{path.name}.incoming")
            if kept is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                _begin(path, draft, kept)
            with draft.open("ab") as file:
                file.write(data)
            if changed is not None:
                os.utime(draft, ns=(changed, changed))
                draft.replace(path)

    def path(self, name: str) -> Path:
        if not is_ours(name):
            raise RpcRefused(f"{name!r} is no part of a sweep's folder.")
        return self._folder / name


def _begin(path: Path, draft: Path, kept: int) -> None:
    with draft.open("ab") as file:
        file.truncate(kept if draft == path else 0)
        if kept and draft != path:
            with path.open("rb") as old:
                for start in range(0, kept, BLOCK):
                    file.write(old.read(min(BLOCK, kept - start)))


def _mark(file: BinaryIO, start: int, length: int) -> Mark:
    return start, length, hashlib.sha256(os.pread(file.fileno(), length, start)).hexdigest()[:32]
