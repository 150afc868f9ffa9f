"""Give each QEMU a cgroup of its own, where the host allows that, so that even a broken-into QEMU has limits.

The cgroup is made below this process's own, so the limits of a container or a service still hold for all its VMs.
"""

import contextlib
import functools
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from vmsweep.common import capacity
from vmsweep.records.sandbox.vm_limits import VmSize

CONTROLLERS = ("memory", "cpu", "pids")
QEMU_MIB = 1024  # QEMU may use this much beyond its guest's memory.
QEMU_THREADS = 256  # QEMU may have this many threads beyond its guest's processors.
_PERIOD_MICROSECONDS = 100_000
_OWN_PROCESSES = "vmsweep-main"
_REMOVE_ATTEMPTS = 100

# Moving a process between cgroups can take Linux tens of milliseconds, in which QEMU can already be starting.
_threads = ThreadPoolExecutor(8, thread_name_prefix="vmsweep-cgroup")


@functools.cache
def parents() -> dict[str, Path]:
    """Return the folder in which this process may make cgroups, for each controller that has one."""
    found = {}
    for controller in CONTROLLERS:
        for folder in _own_folders(controller):
            with contextlib.suppress(OSError):
                if _prepare(folder, controller):
                    found[controller] = folder
    for folder in set(found.values()):
        _remove_abandoned(folder)
    return found


def _own_folders(controller: str) -> list[Path]:
    """List this process's cgroups, of which a host that mixes versions 1 and 2 has two."""
    ancestry = list(capacity.cgroups(controller))
    own = [folder for folder in ancestry if not any(other.parent == folder for other in ancestry)]
    return [folder.parent if folder.name == _OWN_PROCESSES else folder for folder in own]


def _prepare(folder: Path, controller: str) -> bool:
    """Make the controller available to new cgroups in this folder, and tell whether that is allowed."""
    if not os.access(folder, os.W_OK):
        return False
    if not (folder / "cgroup.controllers").exists():
        return True  # Version 1 has no further rule.
    if controller not in (folder / "cgroup.controllers").read_text().split():
        return False
    if (folder / "cgroup.type").exists():  # Only the root of the whole tree lacks this file.
        if not _is_delegated(folder):
            return False
        # In version 2, a cgroup whose children have limits may hold no process itself.
        (folder / _OWN_PROCESSES).mkdir(exist_ok=True)
        for pid in (folder / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (folder / _OWN_PROCESSES / "cgroup.procs").write_text(pid)
    (folder / "cgroup.subtree_control").write_text(f"+{controller}")
    return True


def _is_delegated(folder: Path) -> bool:
    """Tell whether systemd has handed this cgroup over. We may be able to write to others, but leave them alone."""
    return not {"trusted.delegate", "user.delegate"}.isdisjoint(os.listxattr(folder))


def _remove_abandoned(folder: Path) -> None:
    """Remove the cgroups of VMs whose workers were killed. Linux refuses to remove one that has a process."""
    for child in folder.glob("vmsweep-qemu-[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(child.name.rpartition("-")[2])):
                child.rmdir()


class QemuCgroup:
    """This is the cgroup of one QEMU. Where the host allows none, it only steers the kernel's OOM killer."""

    def __init__(self, pid: int, size: VmSize) -> None:
        self._pid = pid
        self._size = size
        self._folders = {controller: parent / f"vmsweep-qemu-{pid}" for controller, parent in parents().items()}
        self.joined: Future[None] = _threads.submit(self._join)

    def _join(self) -> None:
        memory = (self._size.memory_mib + QEMU_MIB) << 20
        quota = (self._size.cpus + 1) * _PERIOD_MICROSECONDS
        # Each controller has one name for its limit in version 2, and may have another in version 1.
        limits: dict[str, dict[str, object]] = {
            "memory": {"memory.max": memory, "memory.limit_in_bytes": memory},
            "cpu": {"cpu.max": f"{quota} {_PERIOD_MICROSECONDS}", "cpu.cfs_quota_us": quota},
            "pids": {"pids.max": self._size.cpus + QEMU_THREADS},
        }
        for controller, folder in self._folders.items():
            # Version 1 refuses a quota that is higher than the parent's, which then holds instead.
            with contextlib.suppress(OSError):
                folder.mkdir(exist_ok=True)
                for name, value in limits[controller].items():
                    if (folder / name).exists():
                        (folder / name).write_text(str(value))
        for folder in set(self._folders.values()):
            with contextlib.suppress(OSError):  # A host may let us make a cgroup, and then refuse to move a process.
                (folder / "cgroup.procs").write_text(str(self._pid))
        # If the node runs out of memory after all, losing one VM costs less than losing a worker with all of its own.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._pid}/oom_score_adj").write_text("1000")

    def close(self) -> None:
        """Remove the cgroup as soon as its QEMU, which must have been killed, has gone."""
        _threads.submit(self._remove)

    def _remove(self) -> None:
        self.joined.result()
        for folder in set(self._folders.values()):
            for _ in range(_REMOVE_ATTEMPTS):
                with contextlib.suppress(OSError):
                    folder.rmdir()
                if not folder.exists():
                    break
                time.sleep(0.02)
