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
    """Name the files by their contents, so that a change makes a new snapshot."""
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
            continue  # a new, empty `runs` must not count as a change
        mode = status.st_mode | 0o777 * stat.S_ISLNK(status.st_mode)  # a link's are Linux's, on a Mac too
        digest.update(os.fsencode(f"{name}\0{mode}\0"))
        if path.is_symlink():
            digest.update(os.fsencode(os.readlink(path)))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return TaskFiles(folder=str(folder), paths=chosen, ignored=ignored, digest=digest.hexdigest()[:32])


def walk(folder: Path, paths: Iterable[str], ignored: tuple[str, ...]) -> Iterator[str]:
    """Links are never followed. Keys in `.env`, and a run's own output, never come along with a folder."""
    # Docker applies the patterns again, exactly. With exceptions among them, a folder may hold some that are wanted.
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
            _warn_of(path)
            continue
        yield name
        if is_folder:
            waiting += (os.path.normpath(f"{name}/{child}") for child in sorted(os.listdir(path), reverse=True))


def is_output(path: Path) -> bool:
    """A sweep's folder, a log, or Python's cache. Taking these would make each run's files differ from the last's."""
    if path.name in ("__pycache__", "nohup.out") or path.suffix == ".eval":
        return True
    return (path / "manifest.json").exists() and (path / "events.jsonl").exists()


@functools.cache
def _warn_of(path: Path) -> None:
    logging.getLogger(__name__).warning(
        f"{path} may hold keys, so the sandbox does not get it. If it should, rename it."
    )
