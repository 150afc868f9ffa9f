"""Pack a task's own files, such as a build context, as a tar archive that a VM reads as a disk."""

import asyncio
import tarfile
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.file_lists import describe, walk
from vmsweep.records.sandbox.stack import TaskFiles
from vmsweep.vm_images.cache import cache_store


async def pack(files: TaskFiles) -> cache_store.CacheEntry:
    """Return the cache entry whose `disk` holds these files. Refuse files that have changed since they were listed."""

    def write(disk: Path) -> None:
        folder = Path(files.folder)
        with tarfile.open(disk, "w") as tar:
            for name in walk(folder, files.paths, files.ignored):
                tar.add(folder / name, name, recursive=False, filter=_owned_by_root)
        if describe(folder, files.paths, files.ignored) != files:
            raise InputError(
                f"The sandbox's files in {folder} changed during the sweep. List any that change in .dockerignore."
            )

    async def build(entry: Path) -> dict[str, Any]:
        if files.gone:
            raise InputError(
                f"The sandbox needs the task's files from {files.folder} ({', '.join(files.paths[:3])}), which are "
                "gone or have changed, and are not in this node's cache. Put them back as the sweep had them."
            )
        await asyncio.to_thread(write, entry / "disk")
        return {"name": f"files of {Path(files.folder).name}"}

    return await cache_store.obtain("files", files.digest, build)


def _owned_by_root(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.uid = info.gid = 0
    info.uname = info.gname = "root"
    return info
