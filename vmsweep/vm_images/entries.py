"""Where the cache's entries are, and their locks.

Each entry has two lock files: one to build it, and one that every user holds shared.
"""

import asyncio
import fcntl
import os
from pathlib import Path
from typing import IO

import platformdirs

from vmsweep.records.errors import InputError

ABOUT = "entry.json"


def root() -> Path:
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the cache in {path}: {error.strerror}. Set VMSWEEP_CACHE to a folder.") from None
    return path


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
