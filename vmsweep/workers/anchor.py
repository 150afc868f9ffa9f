"""Define the anchor, a tiny actor that claims a node for a sweep.

An anchor takes the node's one unit of a Ray resource. If no node is free, the anchor stays pending, and Ray's
autoscaler starts a machine for it. An anchor dies with its driver. It runs no task's code, so if it stops answering,
the node is frozen.

The node may not have vmsweep yet. So this module is pickled by value, and the anchor can start the program that
installs vmsweep and relay lines between that program and the driver.
"""

import os
import platform
import subprocess
import sys

import ray

from vmsweep.records.ray_cluster import NOTICE_VARIABLE


class Anchor:
    def node(self) -> str:
        """Return Ray's id for the node."""
        return ray.get_runtime_context().get_node_id()

    def name(self) -> str:
        """Return the node's host name."""
        return platform.node()

    def is_leaving(self) -> bool:
        """Tell whether the node has been given notice that it will be shut down."""
        return os.path.exists(os.environ.get(NOTICE_VARIABLE, ""))

    def start(self, program: str) -> None:
        """Run this Python source in a new process, which `send` and `receive` then talk to."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def send(self, line: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(line)
        self._process.stdin.flush()

    def receive(self) -> bytes:
        assert self._process.stdout
        return self._process.stdout.readline()
