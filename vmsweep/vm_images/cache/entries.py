"""Locate the cache's entries, and lock them.

Each entry has two lock files. The process that builds the entry holds the `build` lock exclusively. Every process that
uses the entry holds the `use` lock shared, which keeps the entry from being evicted.
"""

import asyncio
import fcntl
from pathlib import Path
from typing import IO

from vmsweep.common import paths

METADATA_FILE = "entry.json"
"""This file in each entry records the id of its build, its size and the facts that its builder returned."""

root = paths.cache


def lock_file(path: Path, purpose: str) -> IO[bytes]:
    """Open one of an entry's lock files. A lock file is never deleted, because another process may be waiting on it."""
    folder = path.parent / ".locks"
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / f"{path.name}.{purpose}").open("ab")


def try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def lock(file: IO[bytes], mode: int) -> None:
    while not try_lock(file, mode):
        await asyncio.sleep(0.05)


def partial_path(path: Path) -> Path:
    """Return the hidden path that an entry has while it is being built or removed."""
    return path.with_name(f".{path.name}.partial")
