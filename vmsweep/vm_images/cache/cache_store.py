"""Get an entry from the node's cache, and build it first if it is missing.

The cache holds guest systems, images, layers and snapshots, and all of the node's processes share it. An entry is a
folder that is filled under another name and then renamed, so a killed process leaves no half-made entry.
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
from vmsweep.vm_images.cache.entries import METADATA_FILE, lock, lock_file, partial_path, root


@dataclass
class CacheEntry:
    """This is a cache entry that is in use. It stays on disk at least until it is closed."""

    path: Path
    build: str
    """This id differs each time that the entry is built, because a snapshot depends on the exact bytes of its disks."""
    about: dict[str, Any]
    """These are the facts that the entry's builder returned."""
    _lock: IO[bytes]

    def touch(self) -> None:
        """Mark the entry as just used, which puts it last in line for eviction."""
        os.utime(self.path / METADATA_FILE)

    def close(self) -> None:
        self._lock.close()


async def obtain(kind: str, key: str, build: Callable[[Path], Awaitable[dict[str, Any]]]) -> CacheEntry:
    """Return an entry, which is built only once however many tasks and processes ask for it.

    `build` fills the folder that it is given, and returns facts about it, which must include a `name` to show to the
    user. The caller must close the entry.
    """
    path = root() / kind / key
    with contextlib.ExitStack() as on_failure:
        in_use = on_failure.enter_context(lock_file(path, "use"))
        await lock(in_use, fcntl.LOCK_SH)
        if not path.exists():
            with lock_file(path, "build") as building:
                await lock(building, fcntl.LOCK_EX)
                if not path.exists():
                    await _create(kind, key, path, build)
        stored = json.loads((path / METADATA_FILE).read_bytes())
        entry = CacheEntry(path=path, build=stored["build"], about=stored["about"], _lock=in_use)
        entry.touch()
        on_failure.pop_all()
        return entry


async def _create(kind: str, key: str, path: Path, build: Callable[[Path], Awaitable[dict[str, Any]]]) -> None:
    """Download an entry from the cluster's shared cache, or else build it and share it."""
    await asyncio.to_thread(eviction.trim)
    with _staging(path) as folder:
        downloaded = await bucket_cache.download(kind, key, folder)
        about = await build(folder) if downloaded is None else downloaded
        await asyncio.to_thread(_seal, folder, about)
    if downloaded is None:
        await bucket_cache.upload(kind, key, path)
    await asyncio.to_thread(eviction.trim)


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    """Yield an empty folder, and rename it to `path` if the block succeeds."""
    folder = partial_path(path)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
        folder.rename(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _seal(folder: Path, about: dict[str, Any]) -> None:
    """Write an entry's metadata, make its files read-only, and flush them to disk."""
    size = sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
    (folder / METADATA_FILE).write_text(json.dumps({"build": uuid.uuid4().hex, "bytes": size, "about": about}))
    for path in folder.rglob("*"):
        if path.is_file():
            # The jail's user must be able to read the file. The cache's own folder keeps other users out.
            path.chmod(0o444)
            with path.open("rb") as file:
                os.fsync(file.fileno())
