"""How far a sweep has got, and the stream of its events."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from vmsweep.records import events


@dataclass
class CellProgress:
    model: str
    label: str
    planned: int
    done: int = 0
    """Scored, or invalid."""
    failed: int = 0
    running: int = 0
    tokens: int = 0


@dataclass
class Progress:
    cells: dict[str, CellProgress]
    unit: str = "episodes"
    started: float = field(default_factory=time.monotonic)
    finished_here: int = 0
    """Episodes finished since `started`, as opposed to by an earlier run."""

    def total(self, count: str) -> int:
        return sum(getattr(cell, count) for cell in self.cells.values())

    @property
    def remaining(self) -> int:
        return self.total("planned") - self.total("done") - self.total("failed")

    @property
    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.started) / self.finished_here * self.remaining if self.finished_here else None


class Watcher(Protocol):
    def note(self, text: str) -> None:
        """Something that the user should read. The text may come from a guest."""

    def update(self, progress: Progress) -> None: ...


class EventLog:
    """events.jsonl. Events are held back until `open`, since a sweep that never starts leaves no folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"
        self._lines: list[bytes] = []
        self._open = False

    def open(self) -> None:
        self._open = True
        if self._path.exists():
            with self._path.open("r+b") as file:
                # A driver that was killed may have left half a line.
                end = file.seek(0, 2)
                while end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    end -= 1
                file.truncate(end)

    def add(self, event: events.Event, **context: Any) -> None:
        fields = {
            "version": events.VERSION,
            "time": event.time,
            "type": event.type,
            **context,
            **event.fields,
        }
        # Twice over, because NaN, a score that Inspect allows, is not JSON. It becomes null.
        plain = json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)
        self._lines.append(json.dumps(plain).encode())

    def flush(self) -> None:
        if self._open and self._lines:
            with self._path.open("ab") as file:
                file.write(b"\n".join(self._lines) + b"\n")
            self._lines.clear()
