"""Make this machine look like one with less memory, by running a command in a cgroup."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.common import eventually
from vmsweep.workers.density import cgroups


@dataclass
class SmallNode:
    folder: Path

    @property
    def prefix(self):
        """Return the words that run a command on the node."""
        return ["sh", "-c", f'echo $$ > "{self.folder}/cgroup.procs" && exec "$@"', "sh"]

    @property
    def has_hit_its_limit(self):
        """Tell whether the kernel has had to kill a process."""
        files = [*self.folder.rglob("memory.oom_control"), *self.folder.glob("memory.events")]
        lines = [line for file in files for line in file.read_text().splitlines()]
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in lines)


@contextlib.contextmanager
def small_node(gib):
    if "memory" not in cgroups.parents():
        pytest.skip("this process may make no cgroup")
    folder = cgroups.parents()["memory"] / f"small-node-{os.getpid()}"
    folder.mkdir()

    def is_removed():
        for each in [*sorted(filter(Path.is_dir, folder.rglob("*")), reverse=True), folder]:
            with contextlib.suppress(OSError):
                each.rmdir()
        return not folder.exists()

    try:
        limit = next(filter(Path.exists, [folder / "memory.max", folder / "memory.limit_in_bytes"]))
        limit.write_text(str(gib << 30))
        yield SmallNode(folder)
    finally:
        eventually(is_removed, 60)
