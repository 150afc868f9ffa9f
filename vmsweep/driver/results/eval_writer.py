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
from vmsweep.driver.plan.hashes.identity import as_json
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.results import code_hash
from vmsweep.driver.results.log_samples import CellEpisodes
from vmsweep.inspect_api import inspect_private
from vmsweep.records.evidence import cheats
from vmsweep.records.replay.outcome import REPLAY_KEY, ReplayRecord
from vmsweep.records.sandbox.agent_program import CRASH_KEY
from vmsweep.records.sandbox.sample_record import sandbox_record

BATCH = 1000
"""At most this many episodes' summaries are in one member of the archive."""
_SLICE_SECONDS = 0.02
_PAUSE_SECONDS = 0.001
_ZIP64_BYTES = 1 << 30

_ENTRIES = "_vmsweep/entries/"
_SUMMARIES = "_journal/summaries/"
_STAMP = "_vmsweep/code-"
"""An empty member has this name and a hash of the code that wrote the log. A log from other code is made anew."""
_START = "_journal/start.json"
# Only a finished log has these three members.
_ALL_SUMMARIES = "summaries.json"
_REDUCTIONS = "reductions.json"
_HEADER = "header.json"


class LogEntry(BaseModel, ser_json_inf_nan="constants"):
    """What a cell's metrics and counts need of one episode, so that its whole sample need not be read again."""

    sample: str
    epoch: int
    version: str
    scores: dict[str, Score]
    metadata: dict[str, Any] | None = None
    """This is the sample's metadata. None stands for the metadata of its row."""
    model_usage: dict[str, ModelUsage]
    role_usage: dict[str, ModelUsage]
    started_at: str | None = None
    completed_at: str | None = None
    limit: str | None = None
    """If a limit ended the episode, this is its type, such as `token` or `context`."""
    network_attempts: int = 0
    blocked: dict[str, int] = {}
    """This maps each host to the number of attempts to reach it that were blocked."""
    attempted_kinds: str = ""
    """This lists the kinds of cheat that a built-in task's episode tried, with spaces between them."""
    touched: bool = False
    """Somebody opened a shell in the episode's sandbox while it ran."""
    agent_crashed: bool = False
    """The coding agent's program failed, and the episode was scored as it stood."""
    resumed: bool = False
    """The episode went on from the replies of an earlier attempt."""
    diverged: bool = False
    """The episode's replay did not go as its recording did."""


def has_older_verdicts(path: Path) -> bool:
    """Say whether a log has outcomes from before they had kinds, which the stored evidence can improve."""
    with contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {each["name"] for each in json.loads(archive.read(_START))["eval"].get("scorers") or []}
        short_names = {name.rpartition("/")[2] for name in names}
        return OUTCOME in short_names and cheats.KIND not in short_names
    return False


class CellLog:
    """The writer of one cell's Inspect log."""

    def __init__(self, path: Path, cell: Cell, added: list[AddedScorer]) -> None:
        self.path = path
        self.fixed_seconds = 0.0
        """The last update would have taken this long if it had had no episode to add."""
        self.header = added_scorers.in_header(cell.header, added)
        self._cell = cell
        self._stamp = _STAMP + code_hash.of_verdicts(cell.grader)
        self._added_names = {each.name for each in added}

    async def update(
        self,
        episodes: CellEpisodes,
        finish: Callable[[Iterator[LogEntry]], EvalLog] | None = None,
        verify: bool = False,
    ) -> None:
        """Bring the log up to date with the store. With `verify`, read all of it first, to find any damage.

        `finish` takes the entries of all episodes and returns the log's final header. Without it, the log is left as
        that of a running eval.
        """
        began = time.monotonic()
        self.path.parent.mkdir(exist_ok=True)
        with atomic.replacing(self.path) as draft:
            if self.path.exists():
                await asyncio.to_thread(shutil.copyfile, self.path, draft)
            stored = _stored_versions(draft, self._stamp, verify)
            if stored is None:
                draft.unlink(missing_ok=True)
            with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
                current, lacking, outdated = _compare_versions(episodes, stored or {})
                _remove(archive, [_START, self._stamp, _ALL_SUMMARIES, _REDUCTIONS, _HEADER, *outdated])
                began_adding = time.monotonic()
                await self._add(archive, episodes, lacking)
                adding_seconds = time.monotonic() - began_adding
                header = self.header
                _write(archive, _START, {"version": header.version, "eval": header.eval, "plan": header.plan})
                archive.writestr(self._stamp, "")
                if finish:
                    _finish(archive, current, finish)
        self.fixed_seconds = time.monotonic() - began - adding_seconds

    async def _add(self, archive: zipfile.ZipFile, episodes: CellEpisodes, lacking: list[tuple[Row, int, str]]) -> None:
        """Add episodes to the archive. Pause often, since this runs in the driver's event loop."""
        batches = len(_batches(archive))
        next_pause = 0.0
        for first in range(0, len(lacking), BATCH):
            sample_summaries, entries = [], []
            for row, epoch, planned_version in lacking[first : first + BATCH]:
                if episodes.version(row, epoch) == planned_version:  # Otherwise the next update adds the episode.
                    sample = episodes.sample(row, epoch)
                    _write(archive, sample_member_name(str(sample.id), epoch), sample)
                    sample_summaries.append(_encode(inspect_private.condensed_sample_summary(sample)))
                    entries.append(_encode(self._entry(row, sample, planned_version)))
                if time.monotonic() >= next_pause:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    next_pause = time.monotonic() + _SLICE_SECONDS
            batches += 1
            archive.writestr(f"{_SUMMARIES}{batches}.json", b"[\n" + b",\n".join(sample_summaries) + b"\n]")
            archive.writestr(f"{_ENTRIES}{batches}", b"\n".join(entries))

    def _entry(self, row: Row, sample: EvalSample, version: str) -> LogEntry:
        scores = sample.scores or {}
        attempted = scores.get(cheats.ATTEMPTED) if self._cell.grader else None
        if self._cell.grader:  # No metric needs a verdict's diffs and test runs, so they stay in the sample.
            scores = {
                name: score if name in self._added_names else Score(value=score.value, explanation=score.explanation)
                for name, score in scores.items()
            }
        has_own_metadata = not self._cell.grader and sample.metadata != (row.sample.metadata or {})
        record = sandbox_record(sample)
        connections = record.connections if record else []
        replay = ReplayRecord.model_validate(sample.store.get(REPLAY_KEY, {}))
        return LogEntry(
            sample=str(sample.id),
            epoch=sample.epoch,
            version=version,
            scores=scores,
            metadata=as_json(sample.metadata) if has_own_metadata else None,
            model_usage=sample.model_usage,
            role_usage=sample.role_usage,
            started_at=sample.started_at,
            completed_at=sample.completed_at,
            limit=sample.limit.type if sample.limit else None,
            network_attempts=len(connections),
            blocked=Counter(each.host for each in connections if each.blocked),
            attempted_kinds=str((attempted.metadata or {}).get("kinds", "")) if attempted else "",
            touched=bool(record and record.touched),
            agent_crashed=CRASH_KEY in sample.store,
            resumed=replay.replayed > 0,
            diverged=replay.divergence is not None,
        )


def _compare_versions(
    episodes: CellEpisodes, stored: dict[tuple[str, int], str]
) -> tuple[dict[tuple[str, int], str], list[tuple[Row, int, str]], list[str]]:
    """Return each episode's current version, the episodes that the log lacks, and the log's outdated members."""
    current, lacking, outdated = {}, [], []
    for row, epoch, current_version in episodes.versions():
        key = str(row.sample.id), epoch
        if current_version:
            current[key] = current_version
        if stored.get(key) == current_version:
            continue
        if key in stored:
            outdated.append(sample_member_name(*key))
        if current_version:
            lacking.append((row, epoch, current_version))
    return current, lacking, outdated


def _finish(
    archive: zipfile.ZipFile, current: dict[tuple[str, int], str], finish: Callable[[Iterator[LogEntry]], EvalLog]
) -> None:
    """Write the members that end a log. Only the entries whose version is in `current` count, each of them once."""
    # The summaries are gathered in a file, since an archive cannot be read while one of its members is being written.
    with tempfile.TemporaryFile(dir=Path(archive.filename or "").parent) as gathered:

        def entries() -> Iterator[LogEntry]:
            for number in _batches(archive):
                lines = archive.read(f"{_SUMMARIES}{number}.json").split(b"\n")[1:-1]
                for entry, summary in zip(_entries(archive, number), lines, strict=False):
                    key = entry["sample"], entry["epoch"]
                    if current.get(key) == entry["version"]:
                        del current[key]
                        if gathered.tell() > len(b"["):
                            gathered.write(b",")
                        gathered.write(summary.removesuffix(b","))
                        yield LogEntry.model_validate(entry, context=inspect_private.get_deserializing_context())

        gathered.write(b"[")
        log = finish(entries())
        gathered.write(b"]")
        size = gathered.tell()
        gathered.seek(0)
        with archive.open(_ALL_SUMMARIES, "w", force_zip64=size > _ZIP64_BYTES) as target:
            shutil.copyfileobj(gathered, target)
    if log.reductions is not None:
        _write(archive, _REDUCTIONS, log.reductions)
    parts = {name: getattr(log, name) for name in ("version", "status", "eval", "plan", "results", "stats", "error")}
    _write(archive, _HEADER, EvalLog(**parts))


def summaries(archive: zipfile.ZipFile) -> Iterator[dict[str, Any]] | None:
    """Iterate over a log's sample summaries, or return None if something other than vmsweep wrote the log.

    Only one batch is in memory at a time, whereas Inspect would hold them all. An episode may occur more than once, and
    its last summary is the one that counts.
    """
    if not _batches(archive):
        return None
    listed = (each for number in _batches(archive) for each in json.loads(archive.read(f"{_SUMMARIES}{number}.json")))
    return (each for each in listed if sample_member_name(str(each["id"]), each["epoch"]) in archive.NameToInfo)


def _stored_versions(path: Path, stamp: str, verify: bool) -> dict[tuple[str, int], str] | None:
    """Return the version of each episode in a log, or None if the log is absent, damaged or from other code."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo(stamp)
            if verify and archive.testzip():
                return None
            entries = (entry for batch in _batches(archive) for entry in _entries(archive, batch))
            found = {(entry["sample"], entry["epoch"]): entry["version"] for entry in entries}
            return {key: version for key, version in found.items() if sample_member_name(*key) in archive.NameToInfo}
    except (FileNotFoundError, KeyError, zipfile.BadZipFile, zlib.error):
        return None


def _batches(archive: zipfile.ZipFile) -> range:
    """Return the numbers of the archive's batches, which count from 1."""
    return range(1, 1 + sum(name.startswith(_ENTRIES) for name in archive.NameToInfo))


def _entries(archive: zipfile.ZipFile, batch: int) -> Iterator[dict[str, Any]]:
    return map(json.loads, archive.read(f"{_ENTRIES}{batch}").splitlines())


def _remove(archive: zipfile.ZipFile, names: list[str]) -> None:
    """Drop members from the archive's directory. Their bytes are written over if they are last, as an ending is."""
    removed = [info for name in names if (info := archive.NameToInfo.pop(name, None))]
    archive.filelist = list(archive.NameToInfo.values())
    last = max((info.header_offset for info in archive.filelist), default=-1)
    archive.start_dir = min([archive.start_dir, *(info.header_offset for info in removed if info.header_offset > last)])


def sample_member_name(sample: str, epoch: int) -> str:
    """Return the name that Inspect gives an episode's sample within a log's archive."""
    return f"samples/{sample}_epoch_{epoch}.json"


def _encode(value: object) -> bytes:
    return inspect_private.to_json_safe(value, indent=None)


def _write(archive: zipfile.ZipFile, name: str, value: object) -> None:
    archive.writestr(name, _encode(value))
