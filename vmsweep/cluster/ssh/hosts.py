"""Bring a cluster of SSH hosts up, and take it down."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from vmsweep.cluster.backend import Note
from vmsweep.cluster.ray_runtime.node_main import NodeSettings
from vmsweep.cluster.rpc_server.software import VERSIONS
from vmsweep.cluster.ssh import connecting
from vmsweep.cluster.ssh.settings import SshClusterConfig, host_label
from vmsweep.cluster.transport import python_packages, upload
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.errors import InputError

MAX_HOSTS = 256
AT_ONCE = 16
JOIN_SECONDS = 180
SYSTEM_SCRIPT = Path(__file__).parents[1] / "install-system.sh"
T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _Host:
    name: str
    rpc: RpcClient
    machine_id: str
    pythons: dict[str, str]
    running: dict[str, Any] | None
    settings: dict[str, Any] = field(default_factory=dict)


def up(cluster: SshClusterConfig, note: Note) -> None:
    """It changes only what differs, and starts nothing until every host has passed its checks."""
    if len(cluster.hosts) > MAX_HOSTS:
        raise InputError(f"A cluster can have up to {MAX_HOSTS} hosts.")
    with contextlib.ExitStack() as stack:
        links = _each(cluster.hosts, lambda name: (name, stack.enter_context(connecting.connected(name))))
        hosts = _each(links, lambda link: _meet(cluster, *link, note))
        _require_distinct(hosts)
        version = _python(hosts)
        kit, contents = python_packages.kit()

        def prepare(host: _Host) -> None:
            note(f"{host.name}: installing vmsweep, on Python {version}")
            python = upload.deliver(host.rpc, kit, contents.sources.__getitem__, host.pythons[version])
            note(f"{host.name}: running `vmsweep doctor`, which at first builds the guest system")
            host.settings = {"python": python, "accelerator": _examine(host, python, cluster.allow_emulation, note)}

        _each(hosts, prepare)
        head, *others = hosts
        cluster.ports = cluster.ports or head.rpc.call("nodes.free_ports", 3)
        cluster.save()
        address = (cluster.head_address or connecting.server_address(head.rpc)) if others else "127.0.0.1"
        _start(cluster, head, address, None, _busy(cluster, head))
        _await(cluster, head, head)
        busy = _busy(cluster, head)
        for host in others:
            own = host.rpc.call("nodes.source_towards", address, cluster.ports[0])
            _start(cluster, host, own, address, busy)
        for host in others:
            _await(cluster, head, host)


def down(cluster: SshClusterConfig, hosts: Sequence[str]) -> list[str]:
    """Returns the problems of those that could not be stopped."""

    def stop(name: str) -> str | None:
        try:
            with connecting.connected(name) as transport:
                connecting.start_rpc_server(transport, name).call("nodes.stop", cluster.node_name(name))
        except InputError as error:
            return str(error)
        return None

    return [problem for problem in _each(hosts, stop) if problem]


def _each(items: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """With the problems of all, if any has one."""
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        futures = [threads.submit(work, item) for item in items]
        if problems := [error for each in futures if isinstance(error := each.exception(), InputError)]:
            raise InputError("\n".join(map(str, problems)))
        return [each.result() for each in futures]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, they end with their connections


def _meet(cluster: SshClusterConfig, name: str, transport: Any, note: Note) -> _Host:
    def told(line: str) -> None:
        if line.startswith(("Installing ", "Giving ", "Allowing ", "Removing ", "To use KVM")):
            note(f"{name}: {line}")

    status, output = connecting.run_script(transport, SYSTEM_SCRIPT.read_bytes(), told)
    if status:
        if "sudo" in output:
            output += f"\nIf sudo asks for a password there, copy {SYSTEM_SCRIPT} to the host and run it once."
        raise InputError(f"{name} could not be given what a worker needs:\n{output}")
    rpc = connecting.start_rpc_server(transport, name)
    running = rpc.call("nodes.settings", cluster.node_name(name))
    return _Host(name, rpc, rpc.call("nodes.machine_id"), rpc.call("software.pythons"), running)


def _require_distinct(hosts: list[_Host]) -> None:
    seen: dict[str, str] = {}
    for host in hosts:
        if (other := seen.setdefault(host.machine_id, host.name)) != host.name:
            raise InputError(f"{other} and {host.name} are the same machine. Name it once.")


def _python(hosts: list[_Host]) -> str:
    """Ray needs one version on all. This machine's is best, since its packages' versions exist for it."""
    for version in [f"{sys.version_info[0]}.{sys.version_info[1]}", *VERSIONS]:
        if all(version in host.pythons for host in hosts):
            return version
    have = "; ".join(f"{host.name} has {', '.join(host.pythons) or 'none'}" for host in hosts)
    raise InputError(
        f"The hosts need one version of Python in common, from 3.11 to 3.14: {have}. "
        "Install it on the others, with `uv python install` or pyenv for example."
    )


def _examine(host: _Host, python: str, allow_emulation: bool, note: Note) -> str:
    checks = {check["name"]: check for check in host.rpc.call("nodes.doctor", python, allow_emulation)}
    if failed := [check for check in checks.values() if check["status"] == "failed"]:
        raise InputError("\n".join(f"{host.name}: {each['name']}: {each['detail']}. {each['fix']}" for each in failed))
    emulated = checks["KVM"]["status"] != "ok"
    note(f"{host.name}: passed its checks, but can only emulate" if emulated else f"{host.name}: passed its checks")
    return "emulation" if emulated else "kvm"


def _busy(cluster: SshClusterConfig, head: _Host) -> bool:
    return any(run["running"] and run["cluster"] == cluster.id for run in head.rpc.call("runs.unfetched"))


def _start(cluster: SshClusterConfig, host: _Host, address: str, head: str | None, busy: bool) -> None:
    wanted = NodeSettings(
        python=host.settings["python"],
        label=host_label(host.name),
        token=cluster.token,
        address=address,
        head=head,
        ports=cluster.ports,
        accelerator=host.settings["accelerator"],
    )
    if busy and host.running:
        # Each sweep brings its own vmsweep, so a node that only has an older one can stay as it is.
        if host.running["address"] != address:
            raise InputError(f"Ray must start anew on {host.name}, and a sweep is running. Wait for it, or cancel it.")
        return
    host.rpc.call("nodes.start", cluster.node_name(host.name), wanted)


def _await(cluster: SshClusterConfig, head: _Host, host: _Host) -> None:
    deadline, pid = time.monotonic() + JOIN_SECONDS, host.rpc.call("nodes.pid", cluster.node_name(host.name))
    while time.monotonic() < deadline:
        try:
            members = head.rpc.call("nodes.members", cluster.dashboard)
        except ConnectionLost:
            raise
        except InputError:
            members = []
        if (host_label(host.name), str(pid)) in [(each["vmsweep/host"], each["vmsweep/process"]) for each in members]:
            return
        time.sleep(1)
    raise InputError(f"Ray did not start on {host.name}:\n{host.rpc.call('nodes.log', cluster.node_name(host.name))}")
