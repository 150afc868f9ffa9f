"""Store a snapshot's memory, and load it once per node into a sealed file that every clone maps.

QEMU before 8.2 opens its memory file for writing even for a private mapping, so a QEMU that a guest has taken over
could poison a file on disk. It cannot write a sealed memfd.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import zstandard

from vmsweep.common import syscalls
from vmsweep.vm_images.cache import cache_store, entries

BLOCK_BYTES = 64 * 1024
OFFSET_BYTES = 8
_ZEROS = bytes(BLOCK_BYTES)


def blank(size: int, name: str = "vmsweep") -> int:
    """Return the descriptor of a new memory file that holds `size` zero bytes."""
    fd = syscalls.memory_file(name)
    os.ftruncate(fd, size)
    return fd


def store(memory: int, path: Path) -> None:
    """Write the blocks that are not all zeros, each after its offset, as one compressed stream."""
    with zstandard.open(path, "wb", zstandard.ZstdCompressor(level=1, write_checksum=True)) as out:
        for offset in _data_blocks(memory):
            block = os.pread(memory, BLOCK_BYTES, offset)
            if block != _ZEROS:
                out.write(offset.to_bytes(OFFSET_BYTES) + block)


def _data_blocks(fd: int) -> Iterator[int]:
    """Yield the offset of each block of a sparse file that holds data."""
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield offset
        offset += BLOCK_BYTES


def fill(memory: int, path: Path) -> None:
    """Copy the blocks that `store` wrote to `path` into a blank memory file."""
    with zstandard.open(path, "rb") as stored:
        while record := stored.read(OFFSET_BYTES + BLOCK_BYTES):
            os.pwrite(memory, memoryview(record)[OFFSET_BYTES:], int.from_bytes(record[:OFFSET_BYTES]))


@contextlib.asynccontextmanager
async def sealed(snapshot: cache_store.CacheEntry, size: int) -> AsyncIterator[int]:
    """Yield the descriptor of a sealed file that holds the snapshot's memory.

    If another process of this user has the memory loaded, its file is shared. Each process that has the file open says
    so with an empty file named PID-FD in the snapshot's `holders` folder.
    """
    name = f"vmsweep-{snapshot.build}"
    holders = snapshot.path / "holders"
    with contextlib.ExitStack() as owned:
        with entries.lock_file(snapshot.path, "build") as loading:
            await entries.lock(loading, fcntl.LOCK_EX)
            holders.mkdir(exist_ok=True)
            borrowed = _borrow(holders, name)
            fd = blank(size, name) if borrowed is None else borrowed
            owned.callback(os.close, fd)
            if borrowed is None:
                await in_thread(fill, fd, snapshot.path / "memory")
                syscalls.seal(fd)
            holder = holders / f"{os.getpid()}-{fd}"
            holder.touch()
            owned.callback(holder.unlink, missing_ok=True)
        yield fd


async def in_thread(work: Callable[[int, Path], None], memory: int, path: Path) -> None:
    """Run `work` in a thread. The thread gets its own descriptor, since it goes on if its caller is cancelled."""

    def run(fd: int) -> None:
        try:
            work(fd, path)
        finally:
            os.close(fd)

    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, run, os.dup(memory)))


def _borrow(holders: Path, name: str) -> int | None:
    """Open the memory file through /proc if any holder still has it, and remove the stale holders on the way."""
    expected = f"/memfd:{name} (deleted)"
    for holder in holders.iterdir():
        link = "/proc/{}/fd/{}".format(*holder.name.split("-"))
        with contextlib.suppress(OSError):
            if os.readlink(link) == expected:
                fd = os.open(link, os.O_RDWR)
                # The holder may have closed it, and opened something else, in between.
                if os.readlink(f"/proc/self/fd/{fd}") == expected:
                    return fd
                os.close(fd)
        holder.unlink(missing_ok=True)
    return None
