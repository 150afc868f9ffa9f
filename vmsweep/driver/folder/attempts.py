"""The sweep's record: one immutable file per attempt, and an index that can be rebuilt from them.

A file is a line of JSON, the `Attempt`, and then the attempt's sample as Zstandard-compressed JSON, if it
got as far as having one.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inspect_ai.log import EvalSample
from pydantic import TypeAdapter, ValidationError

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.inspect_api import inspect_private
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.jobs import AttemptStatus, EpisodePayload
from vmsweep.records.sandbox.sample_record import STORE_KEY, SandboxRecord


@dataclass(frozen=True, slots=True)
class Attempt:
    cell: str
    sample: str
    epoch: int
    number: int
    """From 1, over all of the episode's jobs."""
    kind: str
    """This is the kind of the job's payload."""
    status: AttemptStatus
    cause: str | None
    final: bool
    """Nothing was to follow it: the episode was complete, or given up."""
    has_sample: bool
    node: str
    time: str
    tokens_input: int
    tokens_output: int
    cost: float | None = None
    """In dollars, if its run had prices."""

    @property
    def key(self) -> EpisodeKey:
        return EpisodeKey(self.cell, self.sample, self.epoch)

    @property
    def is_episode(self) -> bool:
        """Tell whether the agent ran in this attempt, as opposed to a check, a grader or an added scorer."""
        return self.kind == EpisodePayload.kind

    @property
    def file(self) -> str:
        # A sample's id can be any text, so it is never part of a path.
        return f"{self.cell}/{_fingerprint(self.sample)}.{self.epoch}.{self.number}"


_ATTEMPT = TypeAdapter(Attempt)
_fingerprint = functools.lru_cache(1 << 14)(fingerprint)


class AttemptStore:
    def __init__(self, sweep: Path, mend: bool = True) -> None:
        """`mend`: add what the index lacks. Only the folder's owner may."""
        self._mend = mend
        self._folder = sweep / "store"
        self._changes = sweep / "changes"
        self._files = sweep / "files"
        self._index = self._folder / "index.jsonl"
        self._attempts: dict[EpisodeKey, list[Attempt]] = defaultdict(list)
        for attempt in sorted(self._scan(), key=lambda attempt: attempt.number):
            self._attempts[attempt.key].append(attempt)

    def _scan(self) -> list[Attempt]:
        indexed = {}
        with contextlib.suppress(FileNotFoundError), self._index.open("rb") as index:
            for line in index:
                with contextlib.suppress(ValidationError):  # torn by a crash
                    attempt = _ATTEMPT.validate_json(line)
                    indexed[attempt.file] = attempt
        cells = [folder.name for folder in self._folder.glob("*") if folder.is_dir()]
        files = (f"{cell}/{name}" for cell in cells for name in os.listdir(self._folder / cell) if name[0] != ".")
        return [indexed.get(file) or self._summary(self._folder / file) for file in files]

    def _summary(self, path: Path) -> Attempt:
        try:
            with path.open("rb") as file:
                attempt = _ATTEMPT.validate_json(file.readline())
        except ValidationError:
            raise InputError(
                f"{path} is damaged, or is not vmsweep's. Remove it, and its episode runs again."
            ) from None
        if self._mend:
            self._add_to_index(attempt)
        return attempt

    def attempts(self, key: EpisodeKey) -> Sequence[Attempt]:
        return self._attempts.get(key, ())

    def has_trajectory(self, key: EpisodeKey) -> bool:
        """Tell whether the episode's agent has finished in some attempt, so that it must not be run again."""
        return any(attempt.status == "done" for attempt in self.attempts(key))

    def add(
        self, attempt: Attempt, sample: bytes | None, changes: bytes | None = None, files: bytes | None = None
    ) -> None:
        """When this returns, the attempt survives a power cut."""
        if files is not None:
            atomic.write(self._files / f"{attempt.file}.zip", files)
        if changes is not None:
            atomic.write(self._changes / f"{attempt.file}.tar.gz", changes)
        atomic.write(self._folder / attempt.file, _ATTEMPT.dump_json(attempt) + b"\n" + (sample or b""))
        self._attempts[attempt.key].append(attempt)
        self._add_to_index(attempt)

    def _add_to_index(self, attempt: Attempt) -> None:
        with self._index.open("ab") as index:  # a torn line costs only a look at two files
            index.write(_ATTEMPT.dump_json(attempt) + b"\n")

    def sample(self, attempt: Attempt) -> EvalSample:
        return inspect_private.unpack((self._folder / attempt.file).read_bytes().partition(b"\n")[2])

    def changes(self, key: EpisodeKey) -> bytes | None:
        """The submission of the episode's attempt that counts, if that is its sandbox's file changes."""
        attempt = next(attempt for attempt in self.attempts(key) if attempt.status == "done")
        with contextlib.suppress(FileNotFoundError):
            return (self._changes / f"{attempt.file}.tar.gz").read_bytes()
        return None

    def files(self, key: EpisodeKey, sample: EvalSample) -> bytes | None:
        """The final files of an episode that kept them. None if it had changed nothing."""
        if not SandboxRecord.model_validate(sample.store[STORE_KEY]).files_bytes:
            return None
        attempt = next(attempt for attempt in self.attempts(key) if attempt.status == "done")
        try:
            return (self._files / f"{attempt.file}.zip").read_bytes()
        except FileNotFoundError as error:
            raise InputError(f"The episode's files are missing: {error.filename} has been removed.") from None

    def evidence(self, key: EpisodeKey) -> list[EvalSample]:
        """The samples of the attempts that count: the episode's, and then its grade jobs'."""
        return [self.sample(each) for each in self.attempts(key) if each.status == "done" and each.has_sample]
