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
from vmsweep.records.nodes import HOME_VARIABLE, NODE_RESOURCE

OBJECT_STORE_BYTES = 1 << 30
AGAIN_SECONDS = 5


class NodeSettings(TypedDict):
    python: str
    label: str
    token: str
    address: str
    """This node's. On loopback, it is a cluster of one."""
    head: str | None
    """The head's address, unless this is it."""
    ports: list[int]
    accelerator: str | None
    """None: it runs no episode."""
    autoscaling: NotRequired[str]


def command(settings: NodeSettings, folder: str) -> list[str]:
    own, dashboard, client = settings["ports"]
    labels = {"vmsweep/host": settings["label"], "vmsweep/cores": capacity.cores()}
    labels["vmsweep/process"] = os.getpid()
    words = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0", "--num-gpus=0"]
    words += [f"--node-ip-address={settings['address']}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    # Ports of the system's choosing, so that another Ray on the machine is not disturbed.
    words += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0", f"--temp-dir={folder}"]
    if settings["accelerator"]:
        labels["vmsweep/accelerator"] = settings["accelerator"]
        words.append(f"--resources={json.dumps({NODE_RESOURCE: 1})}")
    words.append(f"--labels={','.join(f'{name}={value}' for name, value in labels.items())}")
    if settings["head"]:
        return [*words, f"--address={settings['head']}:{own}"]
    words += ["--head", f"--port={own}", f"--ray-client-server-port={client}"]
    words += ["--include-dashboard=true", "--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard}"]
    return words + ([f"--autoscaling-config={settings['autoscaling']}"] if "autoscaling" in settings else [])


def serve(settings: NodeSettings, stopping: threading.Event, once: bool = False) -> None:
    """A node that was cut off is taken for dead, and its Ray ends. So it is started again, unless `once`."""
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    software.hold(None)
    os.environ |= {HOME_VARIABLE: str(Path.home()), "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}
    os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # by the time it is stopped, its jobs have had their turn
    os.environ.pop("RAY_ADDRESS", None)
    while not stopping.is_set():
        with local.privately(settings["token"], settings["address"] == "127.0.0.1") as (folder, environment):
            with environment:
                ray = subprocess.Popen(command(settings, folder))
            while ray.poll() is None and not stopping.wait(0.5):
                continue
            ray.terminate()
            deadline = time.monotonic() + 30
            while ray.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            ray.kill()
        if once:
            return
        stopping.wait(AGAIN_SECONDS)


if __name__ == "__main__":
    serve(json.loads(Path(sys.argv[1], "settings.json").read_bytes()), threading.Event())
