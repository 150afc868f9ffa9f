"""Lock a sweep's folder, so that only one process at a time writes to it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from vmsweep.common.errors import InputError

_LOCK_TRIES = 10  # `is_owned` holds the lock for a moment, so one failure does not show that a driver is running.
_RETRY_SECONDS = 0.02


@contextlib.contextmanager
def owning(path: Path) -> Iterator[None]:
    """Hold a folder's lock, or raise `InputError` if another process has it.

    A missing folder is created, and is removed again at the end if nothing was put in it.
    """
    made = [folder for folder in [path, *path.parents] if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"Cannot use {path} as the sweep's folder: {error.strerror}. Use another.") from None
    try:
        if not os.access(path, os.W_OK):
            raise InputError(f"The folder {path} is not writable. Use another.")
        for _ in range(_LOCK_TRIES):
            if _try_lock(fd, fcntl.LOCK_EX):
                break
            time.sleep(_RETRY_SECONDS)
        else:
            raise InputError(f"Another vmsweep is running in {path}. Wait for it, or use another folder.")
        yield
    finally:
        os.close(fd)
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def waiting_for_lock(path: Path) -> Iterator[None]:
    """Wait for a folder's lock, and hold it. Commands that copy a sweep from its cluster take turns in this way."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def is_owned(path: Path) -> bool:
    """Tell whether some process holds the folder's lock."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return not _try_lock(fd, fcntl.LOCK_SH)
    finally:
        os.close(fd)


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
