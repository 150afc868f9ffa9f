"""How far a sweep has got, and the stream of its events."""

import contextlib
import heapq
import json
import os
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol

from vmsweep.common import secrets
from vmsweep.driver import driver_log
from vmsweep.records import events
from vmsweep.records.episode_ids import EpisodeKey

LISTED_JOBS = 10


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
    """Of every attempt, so far."""
    retries: int = 0
    """Attempts that failed or were cut short, and are to be made again."""
    cost: float | None = None
    stopped: str | None = None
    """Why it starts no further episode."""
    stopped_model: str | None = None
    """The stopped model that it needs: its own, or a scorer's. Its running episodes are then being ended."""

    @property
    def remaining(self) -> int:
        return self.planned - self.done - self.failed


@dataclass
class RunningJob:
    cell: str
    sample: int | str
    epoch: int
    attempt: int
    kind: str
    node: str
    since: str
    events_offset: int
    """Its events come after this many bytes of events.jsonl."""
    tokens_input: int = 0
    tokens_output: int = 0
    cost: float | None = None
    activity: events.Activity = "starting"
    activity_since: str | None = None
    """When the activity began. None stands for the job's own start."""

    def set_activity(self, activity: events.Activity, seconds: float) -> None:
        """Note that the job has been at this activity for so many seconds."""
        began = datetime.now(UTC) - timedelta(seconds=seconds)
        self.activity, self.activity_since = activity, began.isoformat(timespec="milliseconds")

    @property
    def key(self) -> EpisodeKey:
        return EpisodeKey(self.cell, str(self.sample), self.epoch)

    def add_call(self, call: Mapping[str, Any]) -> tuple[int, float]:
        """Of an `llm.call` event's fields. Returns its tokens and cost."""
        self.tokens_input += call["tokens_input"]
        self.tokens_output += call["tokens_output"]
        if call["cost"] is not None:
            self.cost = (self.cost or 0) + call["cost"]
        return call["tokens_input"] + call["tokens_output"], call["cost"] or 0


@dataclass(frozen=True)
class ActivitySummary:
    """What a sweep's running jobs were doing at one moment. It is small, however many of them there are."""

    counts: dict[str, int] = field(default_factory=dict)
    """The number of jobs at each activity."""
    longest: list[tuple[RunningJob, float]] = field(default_factory=list)
    """The jobs that have been at their activity for longest, with the seconds."""

    @classmethod
    def of(cls, running: Collection[RunningJob], now: str) -> "ActivitySummary":
        def began(job: RunningJob) -> str:
            return job.activity_since or job.since

        end = datetime.fromisoformat(now)
        longest = [
            (replace(job), max(0, (end - datetime.fromisoformat(began(job))).total_seconds()))
            for job in heapq.nsmallest(LISTED_JOBS, running, key=began)
        ]
        return cls(dict(Counter(job.activity for job in running).most_common()), longest)

    @classmethod
    def from_json(cls, told: Mapping[str, Any]) -> "ActivitySummary":
        return cls(told["counts"], [(RunningJob(**job), seconds) for job, seconds in told["longest"]])


@dataclass
class Progress:
    cells: dict[str, CellProgress]
    unit: str = "episodes"
    started: float = field(default_factory=time.monotonic)
    finished_here: int = 0
    """Episodes finished since `started`, as opposed to by an earlier run."""
    running: dict[EpisodeKey, RunningJob] = field(default_factory=dict)
    nodes: dict[str, int] = field(default_factory=dict)
    stopped: list[str] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)
    """For each model that keeps the sweep waiting, what its service has answered."""
    activities: ActivitySummary = field(default_factory=ActivitySummary)
    """This is replaced about once a second, and never changed, so a display may read it from its own thread."""

    def restart_clock(self) -> None:
        """Begin to measure the pace from now, so that the time of set-up does not count in the estimate."""
        self.started, self.finished_here = time.monotonic(), 0

    def total(self, count: str) -> int:
        return sum(getattr(cell, count) for cell in self.cells.values())

    @property
    def remaining(self) -> int:
        return self.total("remaining")

    def stop_model(self, model: str, cell: str | None = None) -> None:
        """Note that a model has been stopped: for its own cells, and for another `cell` that has called it."""
        for id, counts in self.cells.items():
            if model == counts.model or id == cell:
                counts.stopped_model = counts.stopped_model or model

    @property
    def stopped_models(self) -> list[str]:
        return list(dict.fromkeys(c.stopped_model for c in self.cells.values() if c.stopped_model and c.remaining))

    @property
    def stopping(self) -> int:
        """Count the running jobs of the cells that need a stopped model."""
        return sum(cell.running for cell in self.cells.values() if cell.stopped_model)

    @property
    def seconds_left(self) -> float | None:
        """Estimate the time left. There is no estimate while a model keeps the sweep waiting."""
        if not self.finished_here or self.waiting:
            return None
        to_run = sum(cell.running if cell.stopped else cell.remaining for cell in self.cells.values())
        to_run -= self.stopping
        return (time.monotonic() - self.started) / self.finished_here * to_run if to_run > 0 else None


class Watcher(Protocol):
    def note(self, text: str) -> None:
        """Something that the user should read. The text may come from a guest."""

    def update(self, progress: Progress) -> None: ...


@dataclass(frozen=True)
class LoggingWatcher:
    """Pass everything on to another watcher, and copy its notes to the driver's log."""

    shown: Watcher

    def note(self, text: str) -> None:
        driver_log.note(text)
        self.shown.note(text)

    def update(self, progress: Progress) -> None:
        self.shown.update(progress)


class EventLog:
    """events.jsonl. Events are held back until `open`, since a sweep that never starts leaves no folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"
        self._lines: list[bytes] = []
        self._open = False
        self.size = 0
        self.problem: OSError | None = None
        """Why some events were not written. The stream is only for watching, so the sweep goes on without them."""

    def open(self) -> None:
        self._open = True
        if self._path.is_file():
            with self._path.open("r+b") as file:
                # A driver that was killed may have left half a line.
                end = file.seek(0, 2)
                while end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    end -= 1
                self.size = file.truncate(end)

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
        self._lines.append(secrets.redact_json(json.dumps(plain).encode()))

    def flush(self) -> None:
        if self._open and self._lines:
            try:
                with self._path.open("ab") as file:
                    written = file.write(b"\n".join(self._lines) + b"\n")
            except OSError as error:
                with contextlib.suppress(OSError):
                    os.truncate(self._path, self.size)  # a full disk takes half a line
                self.problem, written = error, 0
            self.size += written
            self._lines.clear()
