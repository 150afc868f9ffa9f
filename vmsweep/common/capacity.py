"""Find how many cores and how much memory this process may use.

In a container, the affinity mask and /proc/meminfo describe the host. The container's own limits are in its cgroup, or
in any cgroup above that one.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_SELF = Path("/proc/self")


def cores(process: Path = _SELF) -> int:
    """Count the cores that this process can keep busy. A quota is rounded down, but to no less than one core."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in cgroups("cpu", process):
        version_1 = _read_limits(folder / "cpu.cfs_quota_us") + _read_limits(folder / "cpu.cfs_period_us")
        match _read_limits(folder / "cpu.max") or version_1:
            case [quota, period]:
                limits.append(max(1, quota // period))
    return min(limits)


def memory_mib(process: Path = _SELF) -> int:
    """Return the memory that this process and its children can use before they are throttled or killed."""
    limits = [psutil.virtual_memory().total]
    for folder in cgroups("memory", process):
        limits += _memory_limits(folder)
    return min(limits) >> 20


class MemoryGauge:
    """A gauge reads how much more memory this process and its children can have. It is cheap to read often."""

    def __init__(self, process: Path = _SELF) -> None:
        self.total_mib = memory_mib(process)
        machine = psutil.virtual_memory().total
        self._limited = [
            (folder, min(limits))
            for folder in cgroups("memory", process)
            if (limits := [limit for limit in _memory_limits(folder) if limit < machine])
        ]

    def free_mib(self) -> int:
        """Return the memory that is unused, or that holds only cached files which the kernel can drop."""
        free = [psutil.virtual_memory().available]
        for folder, limit in self._limited:
            used = _read_limits(folder / "memory.current") or _read_limits(folder / "memory.usage_in_bytes")
            stat = dict(line.split() for line in _read_or_empty(folder / "memory.stat").splitlines())
            # Version 1 counts the cgroups below this one only in the lines that begin with `total_`.
            cached = (int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("inactive_file", "active_file"))
            free.append(limit - sum(used) + sum(cached))
        return max(0, int(min(free)) >> 20)


def _memory_limits(folder: Path) -> list[int]:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return [limit for name in names for limit in _read_limits(folder / name)]


def cgroups(controller: str, process: Path = _SELF) -> Iterator[Path]:
    """Yield the folder of the process's cgroup and those of its visible ancestors, under cgroups v1 and v2."""
    paths = {}
    for line in _read_or_empty(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)

    for line in _read_or_empty(process / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container is often shown only its own part of the tree, which begins at `root`.
        root, mount_point = map(_unescaped, mount.split(" ")[3:5])
        if not paths[kind].is_relative_to(root):
            continue
        below = paths[kind].relative_to(root)
        if ".." not in below.parts:
            yield from (Path(mount_point, each) for each in [below, *below.parents])


def _unescaped(field: str) -> str:
    """Decode a field of mountinfo, in which the kernel writes a space or a backslash as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read_limits(path: Path) -> list[int]:
    """Read a cgroup's file, leaving out `max` and `-1`, which both mean that there is no limit."""
    return [int(word) for word in _read_or_empty(path).split() if word.isdecimal()]


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # The controller is off at this level, or the system has no cgroups.
        return ""
