"""Start, stop and inspect this machine's Ray node.

Each node has a folder, named by the argument `node`, with its settings, its log and its process id. The node's process,
`vmsweep.cluster.ray_runtime.node_main`, holds that folder for as long as it runs.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from . import node_paths, ray_dashboard
from .wire import RpcRefused

STOP_SECONDS = 90
PORT_RANGE = range(26379, 27000)
"""These ports are below those that the system hands out by itself, so they are still free after a restart."""


def machine_id() -> str:
    """Return a string that identifies this machine. Containers on one kernel are told apart by their networks."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot_id}{os.stat('/proc/self/ns/net').st_ino}"


def environment_variable(name: str) -> str:
    return os.environ.get(name, "")


def free_ports(count: int) -> list[int]:
    """Return some TCP ports that nothing on this machine listens on."""
    found = []
    for port in PORT_RANGE:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            found.append(port)
        if len(found) == count:
            break
    return found


def source_towards(address: str, port: int) -> str:
    """Connect to the head, and return the address that this machine has on that connection."""
    try:
        with socket.create_connection((address, port), timeout=10) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise RpcRefused(
            f"It cannot reach the head at {address}, port {port}: {error.strerror or error}. The hosts must reach each "
            "other on every TCP port. If the head has a better address for that, give it with --head-address."
        ) from None


def doctor(python: str, allow_emulation: bool) -> Any:
    """Run `vmsweep doctor` with an interpreter, and return its checks."""
    command = [python, "-P", "-m", "vmsweep", "doctor", "--json"]
    if allow_emulation:
        command.append("--allow-emulation")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/")
    try:
        return json.loads(done.stdout)["checks"]
    except ValueError:
        raise RpcRefused(f"`vmsweep doctor` failed:\n{node_paths.tail(done.stderr)}") from None


def folder(node: str) -> Path:
    return node_paths.kept("nodes") / node


def settings(node: str) -> Any:
    """Return the settings that a node is running with, or None if it is not running."""
    return json.loads((folder(node) / "settings.json").read_bytes()) if node_paths.is_held(folder(node)) else None


def start(node: str, wanted: dict[str, Any]) -> None:
    """Start or restart a node with these settings. Nothing happens if it is already running with them."""
    if settings(node) == wanted:
        return
    stop(node)
    path = folder(node)
    path.mkdir()
    (path / "settings.json").write_text(json.dumps(wanted))
    held = node_paths.hold(path)
    with (path / "log").open("wb") as log:
        command = [wanted["python"], "-P", "-m", "vmsweep.cluster.ray_runtime.node_main", str(path)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True, pass_fds=[held]
        )
    (path / "pid").write_text(str(process.pid))
    os.close(held)


def stop(node: str) -> None:
    path = folder(node)
    if node_paths.is_held(path):  # Otherwise the process id may have passed to another process.
        os.kill(pid(node), signal.SIGTERM)
    deadline = time.monotonic() + STOP_SECONDS
    while node_paths.is_held(path):
        if time.monotonic() > deadline:
            raise RpcRefused(f"Its Ray did not stop. See {path / 'log'}.")
        time.sleep(0.2)
    shutil.rmtree(path, ignore_errors=True)


def pid(node: str) -> int:
    return int((folder(node) / "pid").read_text())


def log(node: str) -> str:
    return node_paths.tail((folder(node) / "log").read_bytes())


def members(dashboard: ray_dashboard.Dashboard) -> list[dict[str, Any]]:
    """Return the Ray labels of each live node of the cluster."""
    query = "limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
    return [
        node["labels"] for node in ray_dashboard.ask(dashboard, f"/api/v0/nodes?{query}")["data"]["result"]["result"]
    ]
