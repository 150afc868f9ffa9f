"""Keep a cell's Inspect log up to date with the store, converting each episode only once.

A log is a zip archive. An update copies it, adds the episodes that it lacks and renames the copy, so a reader never
sees half of one. Beside each batch of Inspect's summaries is a member of our own, with what the metrics need.
"""

import asyncio
import contextlib
import json
import shutil
import tempfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import Score
from pydantic import BaseModel

from vmsweep.common import atomic
from vmsweep.contracts.grader import OUTCOME
from vmsweep.driver.folder import added_scorers
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.inspect_api import inspect_private
from vmsweep.records.evidence import cheats
from vmsweep.records.sandbox.sample_record import sandbox_record

BATCH = 1000
_OURS = "_vmsweep/entries/"
_SUMMARIES = "_journal/summaries/"
_STAMP = f"_vmsweep/4-{version('vmsweep')}-{version('inspect-ai')}"  # a log from other code is made anew
_START = "_journal/start.json"
_ENDING = ("summaries.json", "reductions.json", "header.json")


class LogEntry(BaseModel, ser_json_inf_nan="constants"):
    sample: str
    epoch: int
    version: str
    scores: dict[str, Score]
    metadata: dict[str, Any] | None = None
    """None: the row's."""
    model_usage: dict[str, ModelUsage]
    role_usage: dict[str, ModelUsage]
    started_at: str | None = None
    completed_at: str | None = None
    limit: str | None = None
    """The type of the limit that ended the episode, such as `token` or `context`."""
    network_attempts: int = 0
    blocked: dict[str, int] = {}
    """How many of the attempts were blocked, by host."""
    attempted_kinds: str = ""
    """The kinds of cheat that a built-in task's episode tried, with spaces between them."""


def has_older_verdicts(path: Path) -> bool:
    """Say whether a log has outcomes from before they had kinds, which the stored evidence can improve."""
    with contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {each["name"] for each in json.loads(archive.read(_START))["eval"].get("scorers") or []}
        return OUTCOME in (short := {name.rpartition("/")[2] for name in names}) and cheats.KIND not in short
    return False


class CellLog:
    def __init__(self, path: Path, cell: Cell, added: list[AddedScorer]) -> None:
        self.path = path
        self.fixed_seconds = 0.0
        """What the last update would have taken with nothing to add."""
        self.header = added_scorers.in_header(cell.header, added)
        self._cell, self._added = cell, {each.name for each in added}

    async def update(
        self,
        episodes: CellEpisodes,
        finish: Callable[[Iterator[LogEntry]], EvalLog] | None = None,
        afresh: bool = False,
    ) -> None:
        """With no `finish`, the log is left as that of a running eval."""
        began = time.monotonic()
        self.path.parent.mkdir(exist_ok=True)
        with atomic.replacing(self.path) as draft:
            if not afresh and self.path.exists():
                await asyncio.to_thread(shutil.copyfile, self.path, draft)
            held = None if afresh else _held(draft)
            if held is None:
                draft.unlink(missing_ok=True)
            with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
                current, lacking, outdated = {}, [], [_START, _STAMP, *_ENDING]
                for row, epoch, now in episodes.versions():
                    had = (held or {}).get(key := (str(row.sample.id), epoch))
                    if now:
                        current[key] = now
                    if had != now:
                        outdated += [member(*key)] * (had is not None)
                        lacking += [(row, epoch, now)] if now else []
                _remove(archive, outdated)
                adding = time.monotonic()
                await self._add(archive, episodes, lacking)
                began += time.monotonic() - adding
                header = self.header
                _write(archive, _START, {"version": header.version, "eval": header.eval, "plan": header.plan})
                archive.writestr(_STAMP, "")
                if finish:
                    _finish(archive, current, finish)
        self.fixed_seconds = time.monotonic() - began

    async def _add(self, archive: zipfile.ZipFile, episodes: CellEpisodes, lacking: list[tuple[Row, int, str]]) -> None:
        """In slices of time, since this shares the driver's loop."""
        batches, due = len(_batches(archive)), 0.0
        for first in range(0, len(lacking), BATCH):
            told, entries = [], []
            for row, epoch, planned in lacking[first : first + BATCH]:
                if episodes.version(row, epoch) == planned:  # or else the next update has it
                    sample = episodes.sample(row, epoch)
                    _write(archive, member(str(sample.id), epoch), sample)
                    told.append(_encode(inspect_private.condensed_sample_summary(sample)))
                    entries.append(_encode(self._entry(row, sample, planned)))
                if time.monotonic() >= due:
                    await asyncio.sleep(0.001)
                    due = time.monotonic() + 0.02
            batches += 1
            archive.writestr(f"{_SUMMARIES}{batches}.json", b"[\n" + b",\n".join(told) + b"\n]")
            archive.writestr(f"{_OURS}{batches}", b"\n".join(entries))

    def _entry(self, row: Row, sample: EvalSample, version: str) -> LogEntry:
        scores = sample.scores or {}
        attempted = scores.get(cheats.ATTEMPTED) if self._cell.grader else None
        if self._cell.grader:  # its diffs and test runs stay in the sample: no metric needs them
            scores = {
                name: score if name in self._added else Score(value=score.value, explanation=score.explanation)
                for name, score in scores.items()
            }
        own = not self._cell.grader and sample.metadata != (row.sample.metadata or {})
        record = sandbox_record(sample)
        attempts = record.connections if record else []
        return LogEntry(
            sample=str(sample.id),
            epoch=sample.epoch,
            version=version,
            scores=scores,
            metadata=as_json(sample.metadata) if own else None,
            model_usage=sample.model_usage,
            role_usage=sample.role_usage,
            started_at=sample.started_at,
            completed_at=sample.completed_at,
            limit=sample.limit.type if sample.limit else None,
            network_attempts=len(attempts),
            blocked=Counter(each.host for each in attempts if each.blocked),
            attempted_kinds=str((attempted.metadata or {}).get("kinds", "")) if attempted else "",
        )


def _finish(
    archive: zipfile.ZipFile, current: dict[tuple[str, int], str], finish: Callable[[Iterator[LogEntry]], EvalLog]
) -> None:
    # In a file, since an archive cannot be read while one of its members is being written.
    with tempfile.TemporaryFile(dir=Path(archive.filename or "").parent) as whole:

        def entries() -> Iterator[LogEntry]:
            for number in _batches(archive):
                lines = archive.read(f"{_SUMMARIES}{number}.json").split(b"\n")[1:-1]
                for entry, summary in zip(_entries(archive, number), lines, strict=False):
                    if current.get(key := (entry["sample"], entry["epoch"])) == entry["version"]:
                        del current[key]
                        whole.write((b"," if whole.tell() > 1 else b"") + summary.removesuffix(b","))
                        yield LogEntry.model_validate(entry, context=inspect_private.get_deserializing_context())

        whole.write(b"[")
        log = finish(entries())
        size = whole.tell() + whole.write(b"]")
        whole.seek(0)
        with archive.open(_ENDING[0], "w", force_zip64=size > 1 << 30) as target:
            shutil.copyfileobj(whole, target)
    if log.reductions is not None:
        _write(archive, _ENDING[1], log.reductions)
    parts = {name: getattr(log, name) for name in ("version", "status", "eval", "plan", "results", "stats", "error")}
    _write(archive, _ENDING[2], EvalLog(**parts))


def summaries(archive: zipfile.ZipFile) -> Iterator[dict[str, Any]] | None:
    """A batch in memory at a time, where Inspect would hold all. A later one replaces an earlier of its episode.

    None if something else wrote the log.
    """
    if not _batches(archive):
        return None
    listed = (each for number in _batches(archive) for each in json.loads(archive.read(f"{_SUMMARIES}{number}.json")))
    return (each for each in listed if member(str(each["id"]), each["epoch"]) in archive.NameToInfo)


def _held(path: Path) -> dict[tuple[str, int], str] | None:
    """Each episode's version. None if the log is absent, damaged, or was written by something else."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo(_STAMP)
            found = {(e["sample"], e["epoch"]): e["version"] for n in _batches(archive) for e in _entries(archive, n)}
            return {key: version for key, version in found.items() if member(*key) in archive.NameToInfo}
    except (FileNotFoundError, KeyError, zipfile.BadZipFile, zlib.error):
        return None


def _batches(archive: zipfile.ZipFile) -> range:
    return range(1, 1 + sum(name.startswith(_OURS) for name in archive.NameToInfo))


def _entries(archive: zipfile.ZipFile, batch: int) -> Iterator[dict[str, Any]]:
    return map(json.loads, archive.read(f"{_OURS}{batch}").splitlines())


def _remove(archive: zipfile.ZipFile, names: list[str]) -> None:
    """From the directory. The bytes are written over if they are last, as a log's ending is."""
    removed = [info for name in names if (info := archive.NameToInfo.pop(name, None))]
    archive.filelist = list(archive.NameToInfo.values())
    last = max((info.header_offset for info in archive.filelist), default=-1)
    archive.start_dir = min([archive.start_dir, *(info.header_offset for info in removed if info.header_offset > last)])


def member(sample: str, epoch: int) -> str:
    return f"samples/{sample}_epoch_{epoch}.json"


def _encode(value: object) -> bytes:
    return inspect_private.to_json_safe(value, indent=None)


def _write(archive: zipfile.ZipFile, name: str, value: object) -> None:
    archive.writestr(name, _encode(value))
