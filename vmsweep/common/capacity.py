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
    for folder in _cgroups("cpu", process):
        version_1 = _read_limits(folder / "cpu.cfs_quota_us") + _read_limits(folder / "cpu.cfs_period_us")
        match _read_limits(folder / "cpu.max") or version_1:
            case [quota, period]:
                limits.append(max(1, quota // period))
    return min(limits)


def memory_mib(process: Path = _SELF) -> int:
    """Return the memory that this process and its children can use before they are throttled or killed."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", process):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _read_limits(folder / name)
    return min(limits) >> 20


def _cgroups(controller: str, process: Path) -> Iterator[Path]:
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
