"""Connect a driver to the Ray cluster on whose head it runs."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vmsweep.cluster.ray_runtime import local
from vmsweep.cluster.rpc_server.software import Bundle
from vmsweep.cluster.transport import rpc_client, upload
from vmsweep.common.errors import InputError
from vmsweep.records.ray_cluster import NODE_RESOURCE, NORMAL_PRIORITY, RayCluster


@contextlib.contextmanager
def ray(
    address: str | None, ours: bool, bundle: Bundle, blobs: Path, environment: dict[str, str]
) -> Iterator[RayCluster]:
    """Connect to Ray, and yield a cluster that can install the sweep's bundle on each node.

    `ours` is true if vmsweep made the cluster. Its workers then have our custom resource, even if none is running yet.
    """
    os.environ.update(local.SWITCHES, RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL="minor")
    import ray

    def install_on_node(call: Callable[..., Any]) -> str:
        """Install the bundle through an RPC server on a node, and return the interpreter that has it.

        `call` calls a method of the actor that holds the node.
        """
        call("start", rpc_client.LOADER)
        rpc = rpc_client.over_streams(call("name"), lambda line: call("send", line), lambda: call("receive"))
        return upload.deliver(rpc, bundle, blobs.joinpath)

    try:
        try:
            # The nodes of a user's own Ray were started without our variables, so the job carries this one.
            runtime = {"env_vars": dict(NORMAL_PRIORITY)}
            ray.init(address, runtime_env=runtime, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise InputError(f"Cannot join the Ray cluster at {address or 'the head'}: {error}") from None
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if ours or any(NODE_RESOURCE in each for each in resources):
            yield RayCluster(environment, grows=True, equip=install_on_node)
        else:
            # The nodes lack our resource, so the driver claims one by reserving as many CPUs as the smallest node has.
            # If a larger node has room for a second claim, that claim stays in place.
            cores = min((each["CPU"] for each in resources if each.get("CPU")), default=1)
            yield RayCluster(environment, grows=True, equip=install_on_node, claim={"num_cpus": cores})
    finally:
        ray.shutdown()
