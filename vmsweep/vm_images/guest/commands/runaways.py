"""End a command that has used up the VM's processes, as the kernel ends one that has used up its memory.

Left alone, a fork bomb stays at the limit for ever, and whatever runs next gets a few thousandths of the CPU.
"""

import contextlib
import os
import select
import signal
from collections import defaultdict
from pathlib import Path

from .. import containers
from ..resources import limits
from . import execute

CONTAINERS = Path(limits.CONTAINERS)


def watch() -> None:
    """Wait for the containers to hit their shared limit on processes, and end the largest command each time."""
    # The `local` file counts only the shared limit. At a service's own `pids_limit`, forks just fail, as under Docker.
    with open(CONTAINERS / "pids.events.local", "rb", buffering=0) as events:
        changes = select.poll()
        changes.register(events, select.POLLPRI)
        seen = events.read()
        while changes.poll():
            if os.pread(events.fileno(), 64, 0) != seen:
                _end_largest_command()
                seen = os.pread(events.fileno(), 64, 0)


def count_processes() -> dict[str, int]:
    """Count the processes that commands have left running, in all containers."""
    count = 0
    for listing in CONTAINERS.glob("*/cgroup.procs"):
        with contextlib.suppress(OSError):  # The container has just ended.
            count += sum(execute.command_number(int(pid)) is not None for pid in listing.read_text().split())
    return {"count": count}


def _end_largest_command() -> None:
    # Freeze the containers, so that no new process replaces a killed one. SIGKILL works on a frozen process.
    with containers.frozen(str(CONTAINERS)):
        threads = defaultdict(list)
        for listing in CONTAINERS.glob("*/cgroup.threads"):
            with contextlib.suppress(OSError):  # The container has just ended.
                for thread in map(int, listing.read_text().split()):
                    threads[execute.command_number(thread)].append(thread)
        threads.pop(None, None)
        for thread in max(threads.values(), key=len, default=[]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(thread, signal.SIGKILL)
