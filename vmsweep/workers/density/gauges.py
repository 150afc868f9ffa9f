"""Measure what the node has left, and what one QEMU process uses."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import psutil

from vmsweep.common import capacity, paths
from vmsweep.records.sandbox.node_load import Level, Scarce


class NodeLevels:
    def __init__(self) -> None:
        self._memory = capacity.MemoryGauge()

    def read(self) -> dict[Scarce, Level]:
        disk = shutil.disk_usage(paths.cache())  # The VMs' own disks are files in the cache's folder.
        return {
            "memory": Level("memory", self._memory.free_mib(), self._memory.total_mib),
            "disk": Level("disk", disk.free >> 20, disk.total >> 20),
        }

    def have_room(self) -> bool:
        """Tell whether enough memory and disk are free for a further VM."""
        return all(level.above("admit") >= 0 for level in self.read().values())


class IdleCores:
    def __init__(self, cores: int) -> None:
        """Measure the processors on which this process may run, of which it may keep as many as `cores` busy."""
        self._cores = cores
        self._last = time.monotonic(), _idle_seconds()

    def since_last_reading(self) -> float:
        (then, idle_before), now = self._last, (time.monotonic(), _idle_seconds())
        self._last = now
        return min(self._cores, (now[1] - idle_before) / max(now[0] - then, 0.01))


def _idle_seconds() -> float:
    allowed = os.sched_getaffinity(0)
    times = psutil.cpu_times(percpu=True)
    return float(sum(each.idle + each.iowait for number, each in enumerate(times) if number in allowed))


class QemuUsage:
    """This reads the use of one QEMU process. A process that has ended uses nothing."""

    def __init__(self, pid: int, own_memory: int | None, disk: int) -> None:
        """Take the descriptors of the VM's disk and, unless the VM is a clone, of its memory file."""
        self._folder = Path(f"/proc/{pid}")
        self._own_memory = own_memory
        self._disk = disk
        # QEMU has started its main thread and its processors' threads by now. Later threads only wait for the disk.
        self._threads = [str(each / "schedstat") for each in self._folder.glob("task/*")]
        self._last: dict[str, tuple[int, int]] = {}
        self.cpu_seconds()

    def cpu_seconds(self) -> tuple[float, float]:
        """Return how long the threads have run, and how long they have waited for a core, since the last call."""
        ran = waited = 0
        for thread in self._threads:
            with contextlib.suppress(OSError, ValueError), open(thread, "rb", buffering=0) as file:
                total_ran, total_waited, _ = map(int, file.read(128).split())
                ran_before, waited_before = self._last.get(thread, (0, 0))
                ran += total_ran - ran_before
                waited += total_waited - waited_before
                self._last[thread] = total_ran, total_waited
        return ran / 1e9, waited / 1e9

    def held_mib(self, resource: Scarce) -> int:
        """Return how much the node would get back if the VM ended."""
        if resource == "disk":
            return _file_mib(self._disk)
        pages = 0
        with contextlib.suppress(OSError, ValueError):
            _, resident, of_files, *_ = map(int, (self._folder / "statm").read_text().split())
            pages = resident - of_files
        return (pages * os.sysconf("SC_PAGE_SIZE") >> 20) + (_file_mib(self._own_memory) if self._own_memory else 0)


def _file_mib(fd: int) -> int:
    return os.fstat(fd).st_blocks * 512 >> 20
