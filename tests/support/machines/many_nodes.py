"""Start a cluster of several Ray nodes on this machine, and run a sweep on it.

The driver is a process of its own: python -m tests.support.machines.many_nodes ADDRESS SWEEP.yaml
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
    """The worker nodes of a local cluster. A test can add and kill nodes while a sweep runs."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.all = []

    def add(self, **environment):
        """Start and return a worker node that has these extra environment variables."""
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
    """Return a context manager that runs a driver for the sweep on the Ray at `address`, and yields its process."""
    path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    sweep_file = write("sweep.json", json.dumps(sweep))
    command = [sys.executable, "-m", "tests.support.machines.many_nodes", address, sweep_file]
    return started(*command, env=os.environ | {"PYTHONPATH": path})


@contextlib.contextmanager
def privately():
    """Set the environment that keeps Ray on this machine, and yield Ray's folder. The user's cache stays in use."""
    with (
        mock.patch.dict(os.environ, VMSWEEP_CACHE=str(paths.cache())),
        local.private_ray_environment() as (folder, environment),
        environment,
    ):
        yield folder


@contextlib.contextmanager
def cluster(count):
    """Start a head and `count` worker nodes, and yield the workers as `Nodes`."""
    with privately() as folder:
        from ray.cluster_utils import Cluster

        Path(folder, "ray").mkdir()  # Ray writes the cluster's address here.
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
    results = vmsweep.run(vmsweep.Sweep.load(sys.argv[2]))
    sys.exit(0 if results.complete else 1)
