"""Keep the cache within its limit, by removing the least recently used entries that nobody holds."""

import contextlib
import fcntl
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from vmsweep.common import sizes
from vmsweep.vm_images.cache import entries

DEFAULT_LIMIT = 200 << 30
KEPT_FREE = 2 << 30  # of the disk, for running VMs
# Building these again gives other bytes, and so another digest for the bundled image.
_PRECIOUS = ("system", "bundled")


@dataclass(frozen=True)
class Listed:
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


def listing() -> list[Listed]:
    """Least recently used first."""
    found = []
    for about in entries.root().glob(f"*/[!.]*/{entries.ABOUT}"):
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            stored = json.loads(about.read_bytes())
            found.append(Listed(about.parent, stored["about"]["name"], stored["bytes"], about.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def limit() -> int:
    if text := os.environ.get("VMSWEEP_CACHE_LIMIT"):
        return sizes.parse(text, "VMSWEEP_CACHE_LIMIT")
    return min(DEFAULT_LIMIT, shutil.disk_usage(entries.root()).total // 2)


def trim(keep: int | None = None, *, spare_precious: bool = True) -> list[Listed]:
    """Remove entries until at most `keep` bytes are left, or none can go. Returns those removed."""
    for leftover in entries.root().glob("*/.*.partial"):
        with entries.lock_file(leftover.with_name(leftover.name[1:].removesuffix(".partial")), "use") as lock:
            if entries.try_lock(lock, fcntl.LOCK_EX):  # so its builder is dead
                shutil.rmtree(leftover, ignore_errors=True)
    found = listing()
    total = sum(entry.bytes for entry in found)
    if keep is None:
        keep = min(limit(), total + shutil.disk_usage(entries.root()).free - KEPT_FREE)
    newest = {entry.kind: entry for entry in found if spare_precious and entry.kind in _PRECIOUS}
    removed = []
    for entry in found:
        if total <= keep:
            break
        if entry is newest.get(entry.kind):
            continue
        with entries.lock_file(entry.path, "use") as lock:
            if entries.try_lock(lock, fcntl.LOCK_EX):
                with contextlib.suppress(FileNotFoundError):
                    # Renamed first, so that a kill leaves no half of it.
                    shutil.rmtree(entry.path.rename(entries.partial(entry.path)))
                total -= entry.bytes
                removed.append(entry)
    return removed
