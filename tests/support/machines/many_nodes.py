"""Several Ray nodes on this machine, and a driver for them.

Usage: python -m tests.support.machines.many_nodes ADDRESS SWEEP.yaml
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import psutil

from tests.support.common import started, write
from tests.support.paths import REPOSITORY
from vmsweep.cluster.ray_runtime import local
from vmsweep.common import paths

SMALL = {"num_cpus": 0, "object_store_memory": 100 << 20, "include_dashboard": False}


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster
        self.all = []

    def add(self, **environment):
        with mock.patch.dict(os.environ, environment):
            self.all.append(self._cluster.add_node(resources={"vmsweep": 1}, **SMALL))
        return self.all[-1]

    def processes(self, node):
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def kill(self, node):
        self.all.remove(node)
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def drive(self, **sweep):
        return drive(self._cluster.address, **sweep)


def drive(address, **sweep):
    path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    command = [
        sys.executable,
        "-m",
        "tests.support.machines.many_nodes",
        address,
        write("sweep.json", json.dumps(sweep)),
    ]
    return started(*command, env=os.environ | {"PYTHONPATH": path})


@contextlib.contextmanager
def privately():
    """Under the switches that keep Ray on this machine, with the user's cache."""
    with (
        mock.patch.dict(os.environ, VMSWEEP_CACHE=str(paths.cache())),
        local.private_ray_environment() as (folder, environment),
        environment,
    ):
        yield folder


@contextlib.contextmanager
def cluster(count):
    with privately() as folder:
        from ray.cluster_utils import Cluster

        Path(folder, "ray").mkdir()  # where it notes the address
        made = Cluster(initialize_head=True, head_node_args=SMALL | {"temp_dir": folder}, shutdown_at_exit=False)
        try:
            nodes = Nodes(made)
            for _ in range(count):
                nodes.add()
            yield nodes
        finally:
            made.shutdown()


if __name__ == "__main__":
    import ray

    import vmsweep

    ray.init(address=sys.argv[1], log_to_driver=False, logging_level="ERROR")
    sys.exit(not vmsweep.run(vmsweep.Sweep.load(sys.argv[2])).complete)
