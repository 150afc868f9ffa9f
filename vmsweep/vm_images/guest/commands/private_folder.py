"""Give the host a folder in a container that the container's other processes cannot reach.

The folder is an empty file system in a copy of the container's mount namespace, which is called a view. Only commands
that are started in the view can see what the folder holds.
"""

import contextlib
import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import containers
from ..errors import RequestRefused
from . import confine

# Both of these are keyed by the name of the view.
_folder_fds: dict[str, int] = {}
_namespace_inodes: dict[str, int] = {}


def begin(service: str, view: str, folder: str) -> None:
    """Make a view of the container in which `folder` is private. Later requests can give `view` as their service."""
    container = containers.running(service)

    def inside() -> tuple[int, int]:
        # This thread alone changes its namespace, and then ends.
        own_proc = os.open("/proc/thread-self", os.O_DIRECTORY)
        container_mounts = os.open(f"/proc/{container.pid}/ns/mnt", os.O_RDONLY)
        try:
            confine.mount_privately(container_mounts, folder)
            return os.open("ns/mnt", os.O_RDONLY, dir_fd=own_proc), os.open(folder, os.O_DIRECTORY)
        finally:
            os.close(own_proc)
            os.close(container_mounts)

    try:
        with ThreadPoolExecutor(1) as thread:
            mounts, opened = thread.submit(inside).result()
        # If a link was planted at that moment, the folder that was opened could be any other folder.
        if os.fstat(opened).st_mode & 0o7777 != confine.PRIVATE_MODE or os.listdir(opened):
            raise RequestRefused("os", f"{folder} was replaced", errno.EBUSY)
    except OSError as error:
        raise RequestRefused("os", str(error), error.errno or errno.EINVAL) from None
    _folder_fds[view] = opened
    _namespace_inodes[view] = os.fstat(mounts).st_ino
    containers.add_view(view, container, mounts)


def read(service: str, name: str, limit: int) -> tuple[dict[str, Any], bytes]:
    """Return the start of a file in a view's private folder.

    The file is opened through the folder's descriptor and not by its path, because a process outside the view can still
    remove the folder and put another in its place.
    """
    try:
        with open(
            os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=_folder_fds[service]), "rb"
        ) as file:
            return {}, file.read(limit) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError as error:
        raise RequestRefused("os", str(error), error.errno or errno.EINVAL) from None


def written_late(service: str, name: str, grace: float) -> dict[str, Any]:
    """Tell whether a file was written after the view's last command had ended, by a process that outlived it.

    A process that ends within `grace` seconds may only have been passing on the command's output, as `tee` does.
    """
    view = containers.running(service)
    try:
        delay = os.stat(name, dir_fd=_folder_fds[service], follow_symlinks=False).st_ctime_ns - view.command_ended_ns
    except OSError:
        return {"late": False}
    return {"late": delay > grace * 1e9 or (delay > 0 and _has_processes(service))}


def _has_processes(service: str) -> bool:
    """Tell whether any process that a command started is still running in the view."""
    for pid in Path(containers.running(service).cgroup, "cgroup.procs").read_text().split():
        with contextlib.suppress(OSError):
            # The view's idle helpers are outside the container's PID namespace.
            is_inside = os.stat(f"/proc/{pid}/ns/pid").st_ino != os.stat("/proc/self/ns/pid").st_ino
            if is_inside and os.stat(f"/proc/{pid}/ns/mnt").st_ino == _namespace_inodes[service]:
                return True
    return False
