"""Set and watch the limits that all of the VM's containers share. A service's own limits are Docker's business."""

import functools
import os
from pathlib import Path

CONTAINERS = "/sys/fs/cgroup/docker"
MIN_FREE_DISK_BYTES = 4 << 20
SYSTEM_THREADS = 4096  # The guest's kernel, Docker and the agent get this many threads beyond the containers' limit.


def set_processes(most: int) -> None:
    Path(CONTAINERS, "pids.max").write_text(str(most))
    Path("/proc/sys/kernel/threads-max").write_text(str(most + SYSTEM_THREADS))
    Path("/proc/sys/kernel/pid_max").write_text(str(max(32768, 2 * (most + SYSTEM_THREADS))))


def exhausted() -> list[str]:
    """Name the shared limits that the containers have run into. The host asks this after every command."""
    names = []
    # If the kernel has killed a process although no cgroup was at its limit, then the whole VM ran out of memory.
    if count("memory.events", b"oom_kill") and (
        count("memory.events.local", b"oom") or not count("memory.events", b"oom")
    ):
        names.append("memory")
    if count("pids.events.local", b"max"):
        names.append("processes")
    disk = os.statvfs("/scratch")
    if disk.f_bavail * disk.f_frsize < MIN_FREE_DISK_BYTES or disk.f_favail == 0:
        names.append("disk")
    return names


def count(file: str, name: bytes) -> int:
    """Read one number from a file of the cgroup that holds all the containers."""
    words = os.pread(_opened(file), 4096, 0).split()
    return int(words[words.index(name) + 1])


@functools.cache
def _opened(file: str) -> int:
    return os.open(f"{CONTAINERS}/{file}", os.O_RDONLY)
