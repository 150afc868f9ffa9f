"""Keep the cache within its limit, by removing the least recently used entries that nobody holds."""

import contextlib
import fcntl
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from vmsweep.common.user_input import sizes
from vmsweep.vm_images.cache import entries

DEFAULT_LIMIT = 200 << 30
KEPT_FREE_BYTES = 8 << 30  # This much of the disk is left free for running VMs. A node with much less takes few jobs.
# Rebuilding an entry of these kinds gives different bytes, and so a different digest for the bundled image.
_PRECIOUS_KINDS = ("system", "bundled")


@dataclass(frozen=True)
class ListedEntry:
    """This describes a cache entry without holding it, so the entry may be evicted at any time."""

    path: Path
    name: str
    bytes: int
    last_used: float

    @property
    def kind(self) -> str:
        return self.path.parent.name

    def in_use(self) -> bool:
        with entries.lock_file(self.path, "use") as lock:
            return not entries.try_lock(lock, fcntl.LOCK_EX)


def listing() -> list[ListedEntry]:
    """List the cache's entries, the least recently used first."""
    found = []
    for metadata in entries.root().glob(f"*/[!.]*/{entries.METADATA_FILE}"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed the entry.
            stored = json.loads(metadata.read_bytes())
            found.append(
                ListedEntry(
                    path=metadata.parent,
                    name=stored["about"]["name"],
                    bytes=stored["bytes"],
                    last_used=metadata.stat().st_mtime,
                )
            )
    return sorted(found, key=lambda entry: entry.last_used)


def limit() -> int:
    """Return the cache's size limit in bytes."""
    if text := os.environ.get("VMSWEEP_CACHE_LIMIT"):
        return sizes.parse(text, "VMSWEEP_CACHE_LIMIT")
    return min(DEFAULT_LIMIT, shutil.disk_usage(entries.root()).total // 2)


def trim(keep: int | None = None, *, spare_precious: bool = True) -> list[ListedEntry]:
    """Remove entries until at most `keep` bytes are left or no more can go, and return the removed entries.

    By default, `keep` is the cache's limit, or less if the disk is nearly full. `spare_precious` keeps the most
    recently used guest system and bundled image.
    """
    _remove_abandoned_folders()
    found = listing()
    total = sum(entry.bytes for entry in found)
    if keep is None:
        keep = min(limit(), total + shutil.disk_usage(entries.root()).free - KEPT_FREE_BYTES)
    newest = {entry.kind: entry for entry in found if spare_precious and entry.kind in _PRECIOUS_KINDS}
    removed = []
    for entry in found:
        if total <= keep:
            break
        if entry is newest.get(entry.kind):
            continue
        with entries.lock_file(entry.path, "use") as lock:
            if entries.try_lock(lock, fcntl.LOCK_EX):
                with contextlib.suppress(FileNotFoundError):
                    # Rename the entry first, so that a kill cannot leave half of it in place.
                    shutil.rmtree(entry.path.rename(entries.partial_path(entry.path)))
                total -= entry.bytes
                removed.append(entry)
    return removed


def _remove_abandoned_folders() -> None:
    """Remove the partial entries that killed processes have left."""
    for leftover in entries.root().glob("*/.*.partial"):
        key = leftover.name.removeprefix(".").removesuffix(".partial")
        with entries.lock_file(leftover.with_name(key), "use") as lock:
            if entries.try_lock(lock, fcntl.LOCK_EX):  # A builder that was still alive would hold this lock.
                shutil.rmtree(leftover, ignore_errors=True)
