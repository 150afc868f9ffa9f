"""How a sweep stands, for another process to read: status.json, and the events since it was written."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import lock
from vmsweep.driver.progress import CellProgress, Progress, RunningJob
from vmsweep.records import events
from vmsweep.records.episode_ids import EpisodeKey

FILE = "status.json"


class Status(BaseModel):
    state: Literal["running", "finished", "stopped"]
    """`finished`: no episode is missing, though some may be in error."""
    starting: bool = False
    """Whether a running sweep is still being set up, so that any counts are those of its earlier runs."""
    updated: str
    seconds_left: float | None = None
    cells: dict[str, CellProgress]
    running: list[RunningJob] = []
    nodes: dict[str, int] = {}
    """Each one's slots."""
    waiting: dict[str, str] = {}
    """For each model that keeps the sweep waiting, what its service has answered."""
    events_offset: int = 0
    """How many bytes of events.jsonl this takes into account."""


def write(folder: Path, progress: Progress, events_offset: int, running: bool) -> None:
    status = Status(
        state="running" if running else "stopped" if progress.remaining else "finished",
        updated=events.now(),
        seconds_left=progress.seconds_left if running else None,
        cells=progress.cells,
        running=list(progress.running.values()),
        nodes=progress.nodes if running else {},
        waiting=progress.waiting if running else {},
        events_offset=events_offset,
    )
    atomic.write(folder / FILE, status.model_dump_json().encode())


@contextlib.contextmanager
def starting(folder: Path) -> Iterator[None]:
    """Mark an earlier run's status until this run writes its own. If it never does, the file is put back as it was."""
    path, before, marked = folder / FILE, b"", b""
    if status := stored(folder):
        marked = status.model_copy(update={"starting": True}).model_dump_json().encode()
        with contextlib.suppress(OSError):  # the sweep can do without this file
            before = path.read_bytes()
            atomic.write(path, marked)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if before and path.read_bytes() == marked:
                atomic.write(path, before)


def read(folder: Path, has_driver: Callable[[Path], bool] = lock.is_owned) -> Status:
    """Of every cell in the folder."""
    owned = folder.is_dir() and has_driver(folder)
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        results = earlier_results(folder)
        cells = {cell["id"]: _from_files(cell, results) for cell in manifest["cells"]}
    except (FileNotFoundError, NotADirectoryError):
        if owned:
            return Status(state="running", starting=True, updated=events.now(), cells={})
        raise InputError(f"{folder} is not a sweep's folder: it has no manifest.json.") from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read the sweep in {folder}: {error!r}") from None
    status = stored(folder) or Status(state="stopped", starting=True, updated=manifest["created"], cells={})
    status.cells = cells | status.cells
    status.starting &= owned
    if status.starting:
        for cell in status.cells.values():
            cell.stopped = cell.stopped_model = None  # this run tries them again
    if status.starting or not owned:
        status.running, status.nodes, status.waiting, status.seconds_left = [], {}, {}, None
        for cell in status.cells.values():
            cell.running = 0
    status.state = "running" if owned else "stopped" if Progress(status.cells).remaining else "finished"
    return status


def earlier_results(folder: Path) -> list[dict[str, Any]]:
    """Read results.json. It is derived from the store, so a missing or damaged one counts as empty."""
    try:
        return [each for each in json.loads((folder / "results.json").read_bytes()) if each["cell"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _from_files(cell: dict[str, Any], results: list[dict[str, Any]]) -> CellProgress:
    label = " ".join(f"{name}={value}" for name, value in cell["params"].items())
    counts = CellProgress(cell["model"], label[:60], len(cell["rows"]) * cell["epochs"])
    for result in (result for result in results if result["cell"] == cell["id"]):
        counts.done, counts.failed = result["completed"] + result.get("invalid", 0), result["errors"]
        counts.tokens = result["tokens_input"] + result["tokens_output"] + result["tokens_wasted"]
        counts.retries, counts.cost = result["retried"], result.get("cost")
    return counts


def stored(folder: Path) -> Status | None:
    try:
        return Status.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def left_running(folder: Path) -> list[RunningJob]:
    """The attempts whose end the last driver did not tell of, with the calls that they had made."""
    if not (status := stored(folder)):
        return []
    found = {each.key: each for each in status.running}
    for event in _events(folder, status.events_offset):
        if "attempt" in event:
            place = event["cell"], event["sample"], event["epoch"]
            key = EpisodeKey(event["cell"], str(event["sample"]), event["epoch"])
            if event.get("status") == "started":
                found[key] = RunningJob(*place, event["attempt"], event["type"], event["node"], event["time"], 0)
            elif "status" in event:
                found.pop(key, None)
            elif event["type"] == "llm.call" and key in found:
                found[key].add_call(event)
    return list(found.values())


def follow(
    folder: Path, episode: RunningJob, has_driver: Callable[[Path], bool] = lock.is_owned
) -> Iterator[dict[str, Any]]:
    """Its events from its start, as they come, until it or the driver ends."""
    own = episode.cell, episode.sample, episode.epoch, episode.attempt
    for event in _events(folder, episode.events_offset, has_driver):
        place = event.get("cell"), event.get("sample"), event.get("epoch"), event.get("attempt")
        if place == own and event["type"] != "validate":  # the check that it waited for has its place too
            yield event
            if event.get("status") not in (None, "started"):
                return


def _events(
    folder: Path, offset: int, has_driver: Callable[[Path], bool] = lambda folder: False
) -> Iterator[dict[str, Any]]:
    if not (path := folder / "events.jsonl").is_file():
        return
    with path.open("rb") as file:
        file.seek(offset)
        while True:
            more = has_driver(folder)  # asked first, so that its last lines are not missed
            while (line := file.readline()).endswith(b"\n"):
                offset += len(line)
                try:
                    yield json.loads(line)
                except ValueError:  # a power cut can leave a hole
                    continue
            if not more:
                return
            file.seek(offset)
            time.sleep(0.2)
