"""A node's cache of guest systems, layers and snapshots, shared by its processes.

An entry is a folder that is filled under another name and then renamed, so a kill leaves nothing half
made. Each entry has two lock files: one to build it, and one that every user holds shared.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import platformdirs

ABOUT = "entry.json"


def root() -> Path:
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


@dataclass
class Entry:
    """A cache entry in use. It stays on disk at least until it is closed."""

    path: Path
    build: str
    """Differs each time that the entry is built: a snapshot depends on the very bytes of its disks."""
    about: dict[str, Any]
    _lock: IO[bytes]

    def touch(self) -> None:
        os.utime(self.path / ABOUT)

    def close(self) -> None:
        self._lock.close()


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


async def obtain(kind: str, key: str, build: Callable[[Path], Awaitable[dict[str, Any]]]) -> Entry:
    """The entry, built once however many ask. `build` fills a folder and returns facts about it."""
    path = root() / kind / key
    with contextlib.ExitStack() as on_failure:
        in_use = on_failure.enter_context(lock_file(path, "use"))
        await lock(in_use, fcntl.LOCK_SH)
        if not path.exists():
            with lock_file(path, "build") as building:
                await lock(building, fcntl.LOCK_EX)
                if not path.exists():
                    with _staging(path) as folder:
                        about = {"build": uuid.uuid4().hex, "about": await build(folder)}
                        (folder / ABOUT).write_text(json.dumps(about))
                        await asyncio.to_thread(_seal, folder)
        stored = json.loads((path / ABOUT).read_bytes())
        entry = Entry(path, stored["build"], stored["about"], in_use)
        entry.touch()
        on_failure.pop_all()
        return entry


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    folder = partial(path)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
        folder.rename(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _seal(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            # Readable by all, for the jail's user; the cache's own folder keeps other users out.
            path.chmod(0o444)
            with path.open("rb") as file:
                os.fsync(file.fileno())
