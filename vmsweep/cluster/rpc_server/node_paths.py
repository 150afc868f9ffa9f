"""Where things are kept on a node, and the locks that say which are in use."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .wire import RpcRefused

DAY = 86_400


def home() -> Path:
    return Path(os.environ.get("_VMSWEEP_HOME") or Path.home())  # as in records/nodes.py


def kept(kind: str) -> Path:
    root = home() / ".local/share/vmsweep"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / kind).mkdir(exist_ok=True)
    return root / kind


def hold(folder: Path) -> int:
    """Mark it as in use, until this process ends or closes the result."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.flock(fd, fcntl.LOCK_SH)
    os.utime(fd)
    return fd


def is_held(folder: Path) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    try:
        for _ in range(3):  # another asker has it for a moment too
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return False
            time.sleep(0.005)
        return True
    finally:
        os.close(fd)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """One installation at a time."""
    with (kept("locks") / "install").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def prune(folders: Iterable[Path], unused_seconds: float) -> None:
    for folder in folders:
        status = folder.lstat()
        if status.st_uid == os.getuid() and status.st_mtime < time.time() - unused_seconds and not is_held(folder):
            (folder / ".ready").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def at_home() -> None:
    """So that pip finds the user's settings."""
    os.environ["HOME"] = str(home())


def run(what: str, command: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd=folder or "/")
    if done.returncode:
        raise RpcRefused(f"{what} failed:\n{tail(done.stdout + done.stderr)}")
    return done.stdout.decode()


def tail(output: bytes) -> str:
    return "\n".join(line[:300] for line in output.decode(errors="replace").strip().splitlines()[-15:])
