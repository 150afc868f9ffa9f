"""A node's cache of guest systems, layers and snapshots, shared by its processes.

An entry is a folder that is filled under another name and then renamed, so a kill leaves nothing half made.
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

from vmsweep.vm_images.cache import bucket_cache, eviction
from vmsweep.vm_images.cache.entries import ABOUT, lock, lock_file, partial, root


@dataclass
class CacheEntry:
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


async def obtain(kind: str, key: str, build: Callable[[Path], Awaitable[dict[str, Any]]]) -> CacheEntry:
    """The entry, built once however many ask. `build` fills a folder and returns facts about it."""
    path = root() / kind / key
    with contextlib.ExitStack() as on_failure:
        in_use = on_failure.enter_context(lock_file(path, "use"))
        await lock(in_use, fcntl.LOCK_SH)
        if not path.exists():
            with lock_file(path, "build") as building:
                await lock(building, fcntl.LOCK_EX)
                if not path.exists():
                    await asyncio.to_thread(eviction.trim)
                    with _staging(path) as folder:
                        taken = await bucket_cache.take(kind, key, folder)
                        await asyncio.to_thread(_seal, folder, await build(folder) if taken is None else taken)
                    if taken is None:
                        await bucket_cache.give(kind, key, path)
                    await asyncio.to_thread(eviction.trim)
        stored = json.loads((path / ABOUT).read_bytes())
        entry = CacheEntry(path, stored["build"], stored["about"], in_use)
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


def _seal(folder: Path, about: dict[str, Any]) -> None:
    size = sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
    (folder / ABOUT).write_text(json.dumps({"build": uuid.uuid4().hex, "bytes": size, "about": about}))
    for path in folder.rglob("*"):
        if path.is_file():
            # Readable by all, for the jail's user; the cache's own folder keeps other users out.
            path.chmod(0o444)
            with path.open("rb") as file:
                os.fsync(file.fileno())
