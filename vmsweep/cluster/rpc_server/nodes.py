"""Start and stop this machine's part in a cluster.

`vmsweep.cluster.ray_runtime.node_main` is the process that plays it.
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


def machine_id() -> str:
    """Return a string that identifies this machine. Containers on one kernel are told apart by their networks."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot_id}{os.stat('/proc/self/ns/net').st_ino}"


def environment_variable(name: str) -> str:
    return os.environ.get(name, "")


def free_ports(count: int) -> list[int]:
    """Below those that the system hands out by itself, so that they are still free after a restart."""
    found = []
    for port in range(26379, 27000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            found.append(port)
        if len(found) == count:
            break
    return found


def source_towards(address: str, port: int) -> str:
    """This machine's address, as the head sees it."""
    try:
        with socket.create_connection((address, port), 10) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise RpcRefused(
            f"It cannot reach the head at {address}, port {port}: {error.strerror or error}. The hosts must reach each "
            "other on every TCP port. If the head has a better address for that, give it with --head-address."
        ) from None


def doctor(python: str, allow_emulation: bool) -> Any:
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
    """Those that it is running with, or None."""
    return json.loads((folder(node) / "settings.json").read_bytes()) if node_paths.is_held(folder(node)) else None


def start(node: str, wanted: dict[str, Any]) -> None:
    """Nothing happens if it is running with these settings."""
    if settings(node) == wanted:
        return
    stop(node)
    (path := folder(node)).mkdir()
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
    if node_paths.is_held(path):  # only then is the number still that of our process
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
    """The labels of the cluster's live nodes."""
    query = "limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
    return [
        node["labels"] for node in ray_dashboard.ask(dashboard, f"/api/v0/nodes?{query}")["data"]["result"]["result"]
    ]
