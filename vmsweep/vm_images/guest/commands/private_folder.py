"""A view of a container in which one folder is empty, and out of reach of every process that is not started there."""

import contextlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import containers
from ..errors import RequestRefused
from . import confine

_folders: dict[str, int] = {}  # by view
_namespaces: dict[str, int] = {}


def begin(service: str, view: str, folder: str) -> None:
    """From now on, `view` is the name of a service."""
    container = containers.running(service)

    def inside() -> tuple[int, int]:
        # This thread alone changes its namespace, and then ends.
        own = os.open("/proc/thread-self", os.O_DIRECTORY)
        theirs = os.open(f"/proc/{container.pid}/ns/mnt", os.O_RDONLY)
        try:
            confine.mount_privately(theirs, folder)
            return os.open("ns/mnt", os.O_RDONLY, dir_fd=own), os.open(folder, os.O_DIRECTORY)
        finally:
            os.close(own)
            os.close(theirs)

    try:
        with ThreadPoolExecutor(1) as thread:
            mounts, opened = thread.submit(inside).result()
        # Through a link that was planted just then, the folder might be any other.
        if os.fstat(opened).st_mode & 0o7777 != confine.PRIVATE_MODE or os.listdir(opened):
            raise RequestRefused("os", f"{folder} was replaced", 16)
    except OSError as error:
        raise RequestRefused("os", str(error), error.errno or 22) from None
    _folders[view], _namespaces[view] = opened, os.fstat(mounts).st_ino
    containers.add_view(view, container, mounts)


def read(service: str, name: str, limit: int) -> tuple[dict[str, Any], bytes]:
    """Not by its path: from outside, the folder can still be removed, and another put in its place."""
    try:
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=_folders[service]), "rb") as file:
            return {}, file.read(limit) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError as error:
        raise RequestRefused("os", str(error), error.errno or 22) from None


def written_late(service: str, name: str, grace: float) -> dict[str, Any]:
    """Say whether a file was written after the view's last command had ended, by a process that outlived it.

    A process that ends within `grace` seconds may only have been passing on the command's output, as `tee` does.
    """
    view = containers.running(service)
    try:
        delay = os.stat(name, dir_fd=_folders[service], follow_symlinks=False).st_ctime_ns - view.command_ended_ns
    except OSError:
        return {"late": False}
    return {"late": delay > grace * 1e9 or (delay > 0 and _has_processes(service))}


def _has_processes(service: str) -> bool:
    for pid in Path(containers.running(service).cgroup, "cgroup.procs").read_text().split():
        with contextlib.suppress(OSError):
            # The view's idle helpers are outside the container's PID namespace.
            is_inside = os.stat(f"/proc/{pid}/ns/pid").st_ino != os.stat("/proc/self/ns/pid").st_ino
            if is_inside and os.stat(f"/proc/{pid}/ns/mnt").st_ino == _namespaces[service]:
                return True
    return False
