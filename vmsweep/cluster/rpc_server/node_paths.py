"""The folders in which vmsweep keeps things on a node, and the locks that mark which of them are in use."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .wire import RpcRefused

KEEP_SECONDS = 30 * 24 * 3600
"""Blobs, environments and fetched runs are deleted after this long without use."""


def home() -> Path:
    """Return the user's real home folder. Ray's processes run with HOME set to a private folder."""
    return Path(os.environ.get("_VMSWEEP_HOME") or Path.home())  # records/nodes.py names this variable too.


def kept(kind: str) -> Path:
    """Return the folder for one kind of thing, such as "runs" or "envs", and create it if it is missing."""
    root = home() / ".local/share/vmsweep"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / kind).mkdir(exist_ok=True)
    return root / kind


def hold(folder: Path) -> int:
    """Mark a folder as in use, until this process ends or closes the returned file descriptor."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.flock(fd, fcntl.LOCK_SH)
    os.utime(fd)
    return fd


def is_held(folder: Path) -> bool:
    """Tell whether any process has marked a folder as in use."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    try:
        for _ in range(3):  # Another process that is making this check also has the lock for a moment.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return False
            time.sleep(0.005)
        return True
    finally:
        os.close(fd)


@contextlib.contextmanager
def install_lock() -> Iterator[None]:
    """Wait for any other installation on this node to end, and keep others out meanwhile."""
    with (kept("locks") / "install").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def prune(folders: Iterable[Path], unused_seconds: float) -> None:
    """Delete those of these folders that are the user's own, are not held, and have been unused for this long."""
    for folder in folders:
        status = folder.lstat()
        if status.st_uid == os.getuid() and status.st_mtime < time.time() - unused_seconds and not is_held(folder):
            (folder / ".ready").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def use_real_home() -> None:
    """Set HOME to the user's real home folder, so that pip finds the user's settings."""
    os.environ["HOME"] = str(home())


def run(what: str, command: Sequence[str | Path], folder: Path | None = None) -> str:
    """Run a command and return its output. If it fails, raise `RpcRefused` with a message that starts with `what`."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd=folder or "/")
    if done.returncode:
        raise RpcRefused(f"{what} failed:\n{tail(done.stdout + done.stderr)}")
    return done.stdout.decode()


def tail(output: bytes) -> str:
    """Return the last lines of a program's output, shortened for an error message."""
    return "\n".join(line[:300] for line in output.decode(errors="replace").strip().splitlines()[-15:])
