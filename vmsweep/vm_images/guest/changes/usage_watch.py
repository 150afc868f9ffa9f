"""See which of the agent's changes to the system are run or loaded, and copy files so that they can be put back."""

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

# From linux/inotify.h. A file that is only written over causes neither event.
_ACCESS, _CLOSE_NOWRITE, _ONESHOT = 0x1, 0x10, 0x80000000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)
_libc.inotify_add_watch.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_uint32]


class Watch:
    """The kernel notes the first reading of each file, so the programs that read them are not slowed."""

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
        read, position = {-1}, 0
        while position < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, position)
            position += _EVENT.size + length
            if watch == -1:  # the queue has overflowed
                read.update(self._watches)
            elif mask & (_ACCESS | _CLOSE_NOWRITE):
                read.add(watch)
        return [number for number, watch in enumerate(self._watches) if watch in read]


_watches: dict[str, Watch] = {}


def survey(
    service: str, system: str, names: str, searches: dict[str, str], limit: int, patience: float
) -> tuple[dict[str, Any], bytes]:
    container = containers.running(service)
    since_ns, set_up, parts = transfer.baseline(service)
    tree = ContainerTree(f"/proc/{container.pid}/root", container.layers, set_up)
    try:
        found = FileSurvey(tree, parts, since_ns, container.path).take(
            system, names, searches, time.monotonic() + patience
        )
    except TooLarge:
        raise RequestRefused("too_large", "") from None
    # A name that is not UTF-8 cannot be named to the host. Only a .pth file is loaded whatever its name.
    nameable = [each for each in found if each["path"].encode(errors="replace").decode() == each["path"]]
    if sum(each["path"].endswith(".pth") for each in found) > sum(each["path"].endswith(".pth") for each in nameable):
        raise RequestRefused("too_large", "")
    described = json.dumps(nameable, ensure_ascii=False)
    if len(payload := described.encode(errors="replace")) > limit:
        raise RequestRefused("too_large", "")
    return {}, payload


def watch(service: str, paths: list[str]) -> None:
    tree = _tree(service)
    if earlier := _watches.pop(service, None):
        earlier.end()
    if len(paths) > 1000:
        for name in ("max_user_watches", "max_queued_events"):
            Path("/proc/sys/fs/inotify", name).write_text(str(1 << 20))
    _watches[service] = Watch([tree.root + tree.resolve(path) for path in paths])


def watched(service: str) -> tuple[dict[str, Any], bytes]:
    return {}, json.dumps(_watches.pop(service).end()).encode()


def copy(service: str, paths: list[str], limit: int) -> tuple[dict[str, Any], bytes]:
    """Pack these files for `apply`. One that is missing is packed as a deletion."""
    tree = _tree(service)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz", compresslevel=1) as tar:
        for path in paths:
            place = tree.place(path)
            try:
                member = tar.gettarinfo(tree.root + place, place[1:])
            except OSError:
                member = None
            if member is None:
                member = tarfile.TarInfo(place[1:])
                member.type = tarfile.CHRTYPE
            if member.size > 8 * limit:
                raise RequestRefused("too_large", path)
            with (tree.open(place) if member.isreg() else None) or io.BytesIO() as file:
                try:
                    tar.addfile(member, file)
                except OSError:  # it is being rewritten
                    raise RequestRefused("too_large", path) from None
            if archive.tell() > limit:
                raise RequestRefused("too_large", path)
    if archive.tell() > limit:
        raise RequestRefused("too_large", "")
    return {}, archive.getvalue()


def digests(service: str, paths: list[str]) -> tuple[dict[str, Any], bytes]:
    """Give each path a digest of what it leads to, which is empty if that is no regular file."""
    tree, found = _tree(service), []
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
