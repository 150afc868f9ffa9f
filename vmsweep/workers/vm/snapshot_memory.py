"""A snapshot's memory, held once per node in a sealed file that every clone maps.

QEMU before 8.2 opens its memory file for writing even for a private mapping, so one that was broken into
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

from vmsweep.vm_images import syscalls
from vmsweep.vm_images.cache import cache_store, entries

BLOCK = 64 * 1024
_ZEROS = bytes(BLOCK)


def blank(size: int, name: str = "vmsweep") -> int:
    fd = syscalls.memory_file(name)
    os.ftruncate(fd, size)
    return fd


def store(memory: int, path: Path) -> None:
    """Write the blocks that are not all zeros, each after its offset, as one compressed stream."""
    with zstandard.open(path, "wb", zstandard.ZstdCompressor(level=1, write_checksum=True)) as out:
        for offset in _data_blocks(memory):
            block = os.pread(memory, BLOCK, offset)
            if block != _ZEROS:
                out.write(offset.to_bytes(8) + block)


def _data_blocks(fd: int) -> Iterator[int]:
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // BLOCK * BLOCK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield offset
        offset += BLOCK


def fill(memory: int, path: Path) -> None:
    with zstandard.open(path, "rb") as stored:
        while record := stored.read(8 + BLOCK):
            os.pwrite(memory, memoryview(record)[8:], int.from_bytes(record[:8]))


@contextlib.asynccontextmanager
async def sealed(snapshot: cache_store.CacheEntry, size: int) -> AsyncIterator[int]:
    """The snapshot's memory. It is borrowed from another process of this user, if one has it loaded."""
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
                await off_loop(fill, fd, snapshot.path / "memory")
                syscalls.seal(fd)
            holder = holders / f"{os.getpid()}-{fd}"
            holder.touch()
            owned.callback(holder.unlink, missing_ok=True)
        yield fd


async def off_loop(work: Callable[[int, Path], None], memory: int, path: Path) -> None:
    """Run `work` in a thread, on a descriptor of its own: the thread goes on if its caller is cancelled."""

    def run(fd: int) -> None:
        try:
            work(fd, path)
        finally:
            os.close(fd)

    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, run, os.dup(memory)))


def _borrow(holders: Path, name: str) -> int | None:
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
