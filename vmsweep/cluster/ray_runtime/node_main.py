"""Keep Ray running on one node of a cluster, until told to stop.

Usage: python -m vmsweep.cluster.ray_runtime.node_main FOLDER
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from vmsweep.cluster.ray_runtime import local
from vmsweep.cluster.rpc_server import software
from vmsweep.common import capacity
from vmsweep.records.ray_cluster import HOME_VARIABLE, NODE_RESOURCE

OBJECT_STORE_BYTES = 1 << 30
RESTART_SECONDS = 5
STOP_SECONDS = 30


class NodeSettings(TypedDict):
    python: str
    label: str
    """Ray lists the node with this as its label "vmsweep/host"."""
    token: str
    address: str
    """This is the node's own address. A node on loopback is a cluster by itself."""
    head: str | None
    """This is the head's address, or None on the head itself."""
    ports: list[int]
    """Ray, its dashboard and its client server listen on these ports of the head, in that order."""
    accelerator: str | None
    """This is "kvm" or "emulation", or None for a node that runs no episodes."""
    autoscaling: NotRequired[str]
    """On a head that launches its own workers, this is the path of the autoscaler's configuration."""


def command(settings: NodeSettings, folder: str) -> list[str]:
    """Return the `ray start` command for a node. Ray keeps its files in `folder`."""
    ray_port, dashboard_port, client_port = settings["ports"]
    labels = {"vmsweep/host": settings["label"], "vmsweep/cores": capacity.cores()}
    labels["vmsweep/process"] = os.getpid()
    words = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0", "--num-gpus=0"]
    words += [f"--node-ip-address={settings['address']}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    # The system chooses these ports, so that another Ray on the machine is not disturbed.
    words += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0", f"--temp-dir={folder}"]
    if settings["accelerator"]:
        labels["vmsweep/accelerator"] = settings["accelerator"]
        words.append(f"--resources={json.dumps({NODE_RESOURCE: 1})}")
    words.append(f"--labels={','.join(f'{name}={value}' for name, value in labels.items())}")
    if settings["head"]:
        return [*words, f"--address={settings['head']}:{ray_port}"]
    words += ["--head", f"--port={ray_port}", f"--ray-client-server-port={client_port}"]
    words += ["--include-dashboard=true", "--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard_port}"]
    if "autoscaling" in settings:
        words.append(f"--autoscaling-config={settings['autoscaling']}")
    return words


def serve(settings: NodeSettings, stopping: threading.Event, once: bool = False) -> None:
    """Run Ray until `stopping` is set or SIGTERM arrives.

    The head takes a node that was cut off for dead, and that node's Ray then ends. So Ray is started again whenever it
    ends, unless `once` is true.
    """
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    software.hold(root=None)
    os.environ |= {HOME_VARIABLE: str(Path.home()), "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}
    # By the time a node is stopped, its jobs have already had their time to finish.
    os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"
    os.environ.pop("RAY_ADDRESS", None)
    while not stopping.is_set():
        with local.private_ray_environment(settings["token"], on_loopback=settings["address"] == "127.0.0.1") as (
            folder,
            environment,
        ):
            with environment:
                ray = subprocess.Popen(command(settings, folder))
            while ray.poll() is None and not stopping.wait(0.5):
                continue
            ray.terminate()
            deadline = time.monotonic() + STOP_SECONDS
            while ray.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            ray.kill()
        if once:
            return
        stopping.wait(RESTART_SECONDS)


if __name__ == "__main__":
    serve(json.loads(Path(sys.argv[1], "settings.json").read_bytes()), threading.Event())
