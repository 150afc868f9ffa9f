"""List the files that a sandbox takes from the host, and name them by their contents."""

import functools
import hashlib
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from docker.utils.build import PatternMatcher

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.stack import TaskFiles

MAX_FILES = 200_000
MAX_BYTES = 8 << 30


def describe(folder: Path, paths: Iterable[str], ignored: tuple[str, ...] = ()) -> TaskFiles:
    """Describe the files at `paths` below `folder`, with a digest of them, so that a change makes a new snapshot."""
    chosen = tuple(sorted(set(paths)))
    if not chosen:
        return TaskFiles()
    digest = hashlib.sha256()
    total = 0
    for count, name in enumerate(walk(folder, chosen, ignored)):
        path = folder / name
        status = path.lstat()
        total += status.st_size
        if count >= MAX_FILES or total > MAX_BYTES:
            raise InputError(
                f"The files that the sandbox takes from {folder} are more than {MAX_FILES} or {MAX_BYTES >> 30} GiB. "
                "Put them in an image."
            )
        if stat.S_ISDIR(status.st_mode) and name not in chosen:
            continue  # A new, empty folder such as `runs` must not count as a change.
        mode = status.st_mode
        if stat.S_ISLNK(mode):
            mode |= 0o777  # Linux gives every link these permissions, and the digest must be the same on a Mac.
        digest.update(os.fsencode(f"{name}\0{mode}\0"))
        if path.is_symlink():
            digest.update(os.fsencode(os.readlink(path)))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return TaskFiles(folder=str(folder), paths=chosen, ignored=ignored, digest=digest.hexdigest()[:32])


def walk(folder: Path, paths: Iterable[str], ignored: tuple[str, ...]) -> Iterator[str]:
    """Yield the relative name of each file and folder at or below `paths`, in a fixed order.

    `ignored` holds patterns in the syntax of .dockerignore. Links are never followed. A `.env` file, which may hold
    keys, and a run's own output are always left out.
    """
    # A `!` pattern may bring back a file of an ignored folder, so such a folder is kept. Docker filters again, exactly.
    matcher = PatternMatcher(list(ignored))
    has_exceptions = any(pattern.startswith("!") for pattern in ignored)
    waiting = list(reversed(list(paths)))
    while waiting:
        name = waiting.pop()
        path = folder / name
        is_folder = path.is_dir() and not path.is_symlink()
        ignore = name != "." and matcher.matches(name)  # type: ignore[arg-type]  # its stub is wrong
        if (ignore and not (is_folder and has_exceptions)) or is_output(path):
            continue
        if path.name == ".env":
            _warn_once_about_env_file(path)
            continue
        yield name
        if is_folder:
            waiting += (os.path.normpath(f"{name}/{child}") for child in sorted(os.listdir(path), reverse=True))


def is_output(path: Path) -> bool:
    """Tell whether a path is a sweep's folder, a log or Python's cache, any of which changes with every run."""
    if path.name in ("__pycache__", "nohup.out") or path.suffix == ".eval":
        return True
    return (path / "manifest.json").exists() and (path / "events.jsonl").exists()


@functools.cache
def _warn_once_about_env_file(path: Path) -> None:
    logging.getLogger(__name__).warning(
        f"{path} may hold keys, so the sandbox does not get it. If it should, rename it."
    )
