"""Serve the host's requests about changes that the evaluated agent has made to a container's system files.

The host can list those files, learn which of them are run or loaded, and copy files so that they can be put back.
"""

import contextlib
import ctypes
import hashlib
import io
import json
import os
import struct
import tarfile
import time
from pathlib import Path
from typing import Any

from .. import containers
from ..errors import RequestRefused
from . import transfer
from .container_tree import ContainerTree
from .layer_changes import TooLarge
from .survey import FileSurvey

# These values are from linux/inotify.h. A file that is only written over causes neither event.
_ACCESS, _CLOSE_NOWRITE, _ONESHOT = 0x1, 0x10, 0x80000000
_EVENT = struct.Struct("iIII")
_MANY_WATCHES = 1000  # Above this number, the kernel's limits on inotify are raised.
_MAX_COMPRESSION_RATIO = 8  # A file is refused unread if it would have to shrink more than this to fit.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.inotify_add_watch.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_uint32]


class ReadWatch:
    """This detects which files are read. The kernel notes only the first read of each, so readers are not slowed."""

    def __init__(self, places: list[str]) -> None:
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if places else -1
        mask = _ACCESS | _CLOSE_NOWRITE | _ONESHOT
        self._watches = [_libc.inotify_add_watch(self._fd, os.fsencode(place), mask) for place in places]

    def end(self) -> list[int]:
        """Return the positions of the files that were read. One that could not be watched counts as read."""
        events = b""
        if self._fd >= 0:
            with contextlib.suppress(BlockingIOError):
                while True:
                    events += os.read(self._fd, 1 << 16)
            os.close(self._fd)
        read = {-1}  # inotify_add_watch returns -1 for a file that it cannot watch.
        position = 0
        while position < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, position)
            position += _EVENT.size + length
            if watch == -1:  # The queue has overflowed.
                read.update(self._watches)
            elif mask & (_ACCESS | _CLOSE_NOWRITE):
                read.add(watch)
        return [number for number, watch in enumerate(self._watches) if watch in read]


_watches: dict[str, ReadWatch] = {}


def survey(
    service: str, system: str, names: str, searches: dict[str, str], limit: int, patience: float
) -> tuple[dict[str, Any], bytes]:
    """Return the result of `FileSurvey.take` as JSON. Refuse if it exceeds `limit` bytes or `patience` seconds."""
    container = containers.running(service)
    since_ns, setup_paths, parts = transfer.baseline(service)
    tree = ContainerTree(f"/proc/{container.pid}/root", container.layers, setup_paths)
    try:
        found = FileSurvey(tree, parts, since_ns, container.path_variable).take(
            system, names, searches, time.monotonic() + patience
        )
    except TooLarge:
        raise RequestRefused("too_large", "") from None
    # A path that is not UTF-8 cannot be sent to the host, so it is left out. That is unsafe only for a .pth file,
    # which Python loads whatever its name is.
    nameable = [each for each in found if each["path"].encode(errors="replace").decode() == each["path"]]
    nameable_paths = {each["path"] for each in nameable}
    if any(each["path"].endswith(".pth") and each["path"] not in nameable_paths for each in found):
        raise RequestRefused("too_large", "")
    described = json.dumps(nameable, ensure_ascii=False)
    payload = described.encode(errors="replace")
    if len(payload) > limit:
        raise RequestRefused("too_large", "")
    return {}, payload


def watch(service: str, paths: list[str]) -> None:
    """Start to watch these files for reads, in place of any earlier watch in the service."""
    tree = _tree(service)
    if earlier := _watches.pop(service, None):
        earlier.end()
    if len(paths) > _MANY_WATCHES:
        for name in ("max_user_watches", "max_queued_events"):
            Path("/proc/sys/fs/inotify", name).write_text(str(1 << 20))
    _watches[service] = ReadWatch([tree.root + tree.resolve(path) for path in paths])


def watched(service: str) -> tuple[dict[str, Any], bytes]:
    """End the service's watch, and return the positions of the files that were read as a JSON list."""
    return {}, json.dumps(_watches.pop(service).end()).encode()


def copy(service: str, paths: list[str], limit: int) -> tuple[dict[str, Any], bytes]:
    """Pack these files for `transfer.apply`. A file that is missing is packed as a deletion."""
    tree = _tree(service)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for path in paths:
            place = tree.resolve_parent(path)
            try:
                member = tar.gettarinfo(tree.root + place, place[1:])
            except OSError:
                member = None
            if member is None:
                member = tarfile.TarInfo(place[1:])
                member.type = tarfile.CHRTYPE
            if member.size > _MAX_COMPRESSION_RATIO * limit:
                raise RequestRefused("too_large", path)
            opened = tree.open(place) if member.isreg() else None
            with opened or io.BytesIO() as file:
                try:
                    tar.addfile(member, file)
                except OSError:  # The file is being rewritten.
                    raise RequestRefused("too_large", path) from None
            if archive.tell() > limit:
                raise RequestRefused("too_large", path)
    if archive.tell() > limit:
        raise RequestRefused("too_large", "")
    return {}, archive.getvalue()


def digests(service: str, paths: list[str]) -> tuple[dict[str, Any], bytes]:
    """Return the mode and digest of the file that each path leads to. The text is empty if that is no regular file."""
    tree = _tree(service)
    found = []
    for path in paths:
        if file := tree.open(tree.resolve(path)):
            with file:
                mode = os.fstat(file.fileno()).st_mode
                found.append(f"{mode:o} {hashlib.file_digest(file, 'sha256').hexdigest()}")
        else:
            found.append("")
    return {}, json.dumps(found).encode()


def _tree(service: str) -> ContainerTree:
    return ContainerTree(f"/proc/{containers.running(service).pid}/root", [], ())
