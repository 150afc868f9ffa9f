"""A task's own files, as a tar archive on a disk."""

import asyncio
import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vmsweep.records.errors import InputError
from vmsweep.records.stack import Files
from vmsweep.vm_images import cache

MAX_FILES = 200_000
MAX_BYTES = 8 << 30


def describe(folder: Path, paths: Iterable[str]) -> Files:
    """Name the files by their contents, so that a change makes a new snapshot."""
    chosen = tuple(sorted(set(paths)))
    if not chosen:
        return Files()
    digest = hashlib.sha256()
    total = 0
    for count, name in enumerate(_walk(folder, chosen)):
        path = folder / name
        status = path.lstat()
        total += status.st_size
        if count >= MAX_FILES or total > MAX_BYTES:
            raise InputError(
                f"The files that the sandbox takes from {folder} are more than {MAX_FILES} or {MAX_BYTES >> 30} GiB. "
                "Put them in an image."
            )
        digest.update(os.fsencode(f"{name}\0{status.st_mode}\0"))
        if path.is_symlink():
            digest.update(os.fsencode(os.readlink(path)))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return Files(folder=str(folder), paths=chosen, digest=digest.hexdigest()[:32])


def _walk(folder: Path, paths: Iterable[str]) -> Iterator[str]:
    """Links are never followed. `.env` holds the user's keys, so it never comes along with a folder."""
    for name in paths:
        yield name
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            children = sorted(set(os.listdir(folder / name)) - {".env"})
            yield from _walk(folder, (os.path.normpath(f"{name}/{child}") for child in children))


async def pack(files: Files) -> cache.Entry:
    def write(disk: Path) -> None:
        folder = Path(files.folder)
        with tarfile.open(disk, "w") as tar:
            for name in _walk(folder, files.paths):
                tar.add(folder / name, name, recursive=False, filter=_owned_by_root)
        if describe(folder, files.paths) != files:
            raise InputError(f"The sandbox's files in {folder} changed during the sweep. Run it again.")

    async def build(entry: Path) -> dict[str, Any]:
        await asyncio.to_thread(write, entry / "disk")
        return {"name": f"files of {Path(files.folder).name}"}

    return await cache.obtain("files", files.digest, build)


def _owned_by_root(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.uid = info.gid = 0
    info.uname = info.gname = "root"
    return info
