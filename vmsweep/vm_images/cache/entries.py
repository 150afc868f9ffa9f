"""Where the cache's entries are, and their locks.

Each entry has two lock files: one to build it, and one that every user holds shared.
"""

import asyncio
import fcntl
from pathlib import Path
from typing import IO

from vmsweep.common import paths

ABOUT = "entry.json"

root = paths.cache


def lock_file(path: Path, purpose: str) -> IO[bytes]:
    # Never deleted: another process may be waiting on it.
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


def partial(path: Path) -> Path:
    """Where an entry is while it is being made or removed."""
    return path.with_name(f".{path.name}.partial")
