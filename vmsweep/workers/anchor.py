"""The actor that holds a node for a sweep.

It takes the node's one unit of a Ray resource, so an anchor that is still waiting asks the autoscaler for a node, and
dies with its driver. It runs no task's code, so its silence means that the node is frozen. The node may not have
vmsweep yet: this module travels by value, and relays for the program that installs it.
"""

import os
import platform
import subprocess
import sys

import ray

from vmsweep.records.nodes import NOTICE_VARIABLE


class Anchor:
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def name(self) -> str:
        return platform.node()

    def is_leaving(self) -> bool:
        return os.path.exists(os.environ.get(NOTICE_VARIABLE, ""))

    def start(self, program: str) -> None:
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
