"""A driver's connection to the cluster on whose head it runs."""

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
from vmsweep.records.nodes import NODE_RESOURCE, NORMAL_PRIORITY, RayCluster


@contextlib.contextmanager
def ray(address: str | None, ours: bool, kit: Bundle, blobs: Path, environment: dict[str, str]) -> Iterator[RayCluster]:
    """`ours`: vmsweep made the cluster, so its workers have our resource, even while there is none."""
    os.environ.update(local.SWITCHES, RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL="minor")
    import ray

    def equip(call: Callable[..., Any]) -> str:
        call("start", rpc_client.LOADER)
        desk = rpc_client.over_streams(call("name"), lambda line: call("send", line), lambda: call("receive"))
        return upload.deliver(desk, kit, blobs.joinpath)

    try:
        try:
            # The nodes of a user's own Ray were started without our variables, so the job carries this one.
            runtime = {"env_vars": dict(NORMAL_PRIORITY)}
            ray.init(address, runtime_env=runtime, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise InputError(f"Cannot join the Ray cluster at {address or 'the head'}: {error}") from None
        offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if ours or any(NODE_RESOURCE in each for each in offers):
            yield RayCluster(environment, True, equip)
        else:
            # A whole node's processors, as far as they tell nodes apart. An anchor that gets a second share keeps it.
            cores = min((each["CPU"] for each in offers if each.get("CPU")), default=1)
            yield RayCluster(environment, True, equip, {"num_cpus": cores})
    finally:
        ray.shutdown()
