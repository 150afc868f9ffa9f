"""One writer to a folder."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from vmsweep.common.errors import InputError


@contextlib.contextmanager
def owning(path: Path) -> Iterator[None]:
    """A folder made here is removed again if nothing was put in it."""
    made = [folder for folder in [path, *path.parents] if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"Cannot use {path} as the sweep's folder: {error.strerror}. Use another.") from None
    try:
        if not os.access(path, os.W_OK):
            raise InputError(f"The folder {path} is not writable. Use another.")
        for _ in range(10):  # `is_owned` holds the lock for a moment
            if _lock(fd, fcntl.LOCK_EX):
                break
            time.sleep(0.02)
        else:
            raise InputError(f"Another vmsweep is running in {path}. Wait for it, or use another folder.")
        yield
    finally:
        os.close(fd)
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """For copying into it from a cluster, which several commands may do."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def is_owned(path: Path) -> bool:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return not _lock(fd, fcntl.LOCK_SH)
    finally:
        os.close(fd)


def _lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
