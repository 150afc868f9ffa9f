"""What has changed in an overlay's upper folder, as a gzipped tar archive, and the same change made elsewhere.

As in the overlay itself, a character device in the archive means that its path was deleted.
"""

import contextlib
import gzip
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

MAX_FILES = 200_000
MAX_BYTES = 1 << 30  # before compression


class Entry(NamedTuple):
    kind: int
    size: int
    version: tuple[int, int]
    hides_lower: bool
    """A folder that was removed and made again shows nothing of the image's."""


Listing = dict[str, Entry]


class TooLarge(Exception):
    pass


def scan(upper: str, exclude: frozenset[str] = frozenset(), most: float = float("inf")) -> Listing:
    """Parents come before their children. Python's caches are left out: they could stand in for a test's source."""
    found = {}
    folders = [""]
    while folders:
        folder = folders.pop()
        with os.scandir(upper + folder) as entries:
            for entry in entries:
                path = f"{folder}/{entry.name}"
                if entry.name != "__pycache__" and path not in exclude:
                    status = entry.stat(follow_symlinks=False)
                    kind = stat.S_IFMT(status.st_mode)
                    hides = kind == stat.S_IFDIR and _hides_lower(entry.path)
                    found[path] = Entry(kind, status.st_size, (status.st_ino, status.st_ctime_ns), hides)
                    if kind == stat.S_IFDIR:
                        folders.append(path)
                if len(found) > most:
                    raise TooLarge
    return found


def pack(upper: str, before: Listing, exclude: frozenset[str], limit: int) -> bytes:
    now = scan(upper, exclude, len(before) + MAX_FILES)
    changed = [path for path in now if now[path] != before.get(path)]
    if sum(now[path].size for path in changed) > MAX_BYTES:
        raise TooLarge
    archive = _Bounded(limit)
    with gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=1) as zipped, tarfile.TarFile("", "w", zipped) as tar:
        for path in _deleted(before, now, exclude):
            marker = tarfile.TarInfo(path[1:])
            marker.type = tarfile.CHRTYPE
            tar.addfile(marker)
        for path in changed:
            if now[path].kind == stat.S_IFREG:
                with open(upper + path, "rb") as file:
                    tar.addfile(tar.gettarinfo(upper + path, path[1:]), file)
            elif now[path].kind in (stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO):
                tar.addfile(tar.gettarinfo(upper + path, path[1:]))
    return archive.getvalue()


def _deleted(before: Listing, now: Listing, exclude: frozenset[str]) -> Iterator[str]:
    for path in before:
        parent = os.path.dirname(path)
        is_topmost = parent == "/" or (parent in now and now[parent].kind == stat.S_IFDIR)
        if path not in now and path not in exclude and is_topmost:
            yield path
    for path, entry in now.items():
        # What was hidden before is hidden in the other copy too.
        hidden_before = path in before and before[path].hides_lower
        if (entry.kind == stat.S_IFCHR and entry != before.get(path)) or (entry.hides_lower and not hidden_before):
            yield path


def _hides_lower(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return os.getxattr(folder, "trusted.overlay.opaque") == b"y"
    return False


class _Bounded(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self.tell() + len(data) > self._limit:
            raise TooLarge
        return super().write(data)


def unpack(root: str, archive: bytes) -> None:
    """The archive is hostile, and its links lead anywhere: the caller confines this to `root`."""
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
        for member in tar:
            path = os.path.join(root, member.name)
            if os.path.islink(path) or not os.path.isdir(path):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(path)
            elif not member.isdir():
                shutil.rmtree(path)
            if not member.ischr():
                tar.extract(member, root, numeric_owner=True, filter="fully_trusted")
