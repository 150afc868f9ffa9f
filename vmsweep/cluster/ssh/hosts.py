"""Bring a cluster of SSH hosts up, and take it down."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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
MAX_PARALLEL_HOSTS = 16
JOIN_SECONDS = 180
SYSTEM_SCRIPT = Path(__file__).parents[1] / "install-system.sh"
T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _Host:
    """A host that `up` is connected to."""

    name: str
    rpc: RpcClient
    machine_id: str
    pythons: dict[str, str]
    """This maps each version of Python on the host to its interpreter."""
    running_settings: dict[str, Any] | None
    """If this cluster's Ray already runs on the host, it was started with these settings."""
    python: str = ""
    """This interpreter has vmsweep installed. `_install` sets it, and the accelerator too."""
    accelerator: str | None = None


def up(cluster: SshClusterConfig, note: Note) -> None:
    """Install vmsweep and start Ray on each host.

    Only what differs from the wanted state is changed, and nothing starts until every host has passed its checks.
    """
    if len(cluster.hosts) > MAX_HOSTS:
        raise InputError(f"A cluster can have up to {MAX_HOSTS} hosts.")
    with contextlib.ExitStack() as stack:
        opened = _in_parallel(cluster.hosts, lambda name: stack.enter_context(connecting.connected(name)))
        transports = dict(zip(cluster.hosts, opened, strict=True))
        hosts = _in_parallel(cluster.hosts, lambda name: _prepare_system(cluster, name, transports[name], note))
        _require_distinct(hosts)
        _install(hosts, cluster.allow_emulation, note)
        head, *others = hosts
        cluster.ports = cluster.ports or head.rpc.call("nodes.free_ports", 3)
        cluster.save()
        _start_cluster(cluster, head, others)


def _install(hosts: list[_Host], allow_emulation: bool, note: Note) -> None:
    """Install vmsweep on each host, and check that the host can run VMs."""
    version = _common_python(hosts)
    bundle, contents = python_packages.build_bundle()

    def install_on(host: _Host) -> None:
        note(f"{host.name}: installing vmsweep, on Python {version}")
        host.python = upload.deliver(host.rpc, bundle, contents.sources.__getitem__, host.pythons[version])
        note(f"{host.name}: running `vmsweep doctor`, which at first builds the guest system")
        host.accelerator = _run_doctor(host, allow_emulation, note)

    _in_parallel(hosts, install_on)


def _start_cluster(cluster: SshClusterConfig, head: _Host, others: list[_Host]) -> None:
    """Start Ray on the head and then on the other hosts, and wait until all have joined."""
    head_address = "127.0.0.1"  # A cluster of one host stays on loopback.
    if others:
        head_address = cluster.head_address or connecting.server_address(head.rpc)
    _start_ray(cluster, head, address=head_address, head_address=None, busy=_has_running_sweep(cluster, head))
    _await_join(cluster, head, head)
    busy = _has_running_sweep(cluster, head)
    for host in others:
        address = host.rpc.call("nodes.source_towards", head_address, cluster.ports[0])
        _start_ray(cluster, host, address=address, head_address=head_address, busy=busy)
    for host in others:
        _await_join(cluster, head, host)


def down(cluster: SshClusterConfig, hosts: Sequence[str]) -> list[str]:
    """Stop Ray on some of a cluster's hosts. Return an error message for each host on which that failed."""

    def stop(name: str) -> str | None:
        try:
            with connecting.connected(name) as transport:
                connecting.start_rpc_server(transport, name).call("nodes.stop", cluster.node_name(name))
        except InputError as error:
            return str(error)
        return None

    return [problem for problem in _in_parallel(hosts, stop) if problem]


def _in_parallel(items: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """Apply `work` to each item in threads. If any raise `InputError`, raise one that has all their messages."""
    threads = ThreadPoolExecutor(MAX_PARALLEL_HOSTS)
    try:
        futures = [threads.submit(work, item) for item in items]
        errors = [future.exception() for future in futures]
        if problems := [error for error in errors if isinstance(error, InputError)]:
            raise InputError("\n".join(map(str, problems)))
        return [each.result() for each in futures]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, the threads end with their connections.


def _prepare_system(cluster: SshClusterConfig, name: str, transport: Any, note: Note) -> _Host:
    """Install the system packages that a host lacks, and start an RPC server on it."""

    def pass_on(line: str) -> None:
        if line.startswith(("Installing ", "Giving ", "Allowing ", "Removing ", "To use KVM")):
            note(f"{name}: {line}")

    status, output = connecting.run_script(transport, SYSTEM_SCRIPT.read_bytes(), pass_on)
    if status:
        if "sudo" in output:
            output += f"\nIf sudo asks for a password there, copy {SYSTEM_SCRIPT} to the host and run it once."
        raise InputError(f"{name} could not be given what a worker needs:\n{output}")
    rpc = connecting.start_rpc_server(transport, name)
    running = rpc.call("nodes.settings", cluster.node_name(name))
    return _Host(
        name=name,
        rpc=rpc,
        machine_id=rpc.call("nodes.machine_id"),
        pythons=rpc.call("software.pythons"),
        running_settings=running,
    )


def _require_distinct(hosts: list[_Host]) -> None:
    seen: dict[str, str] = {}
    for host in hosts:
        other = seen.setdefault(host.machine_id, host.name)
        if other != host.name:
            raise InputError(f"{other} and {host.name} are the same machine. Name it once.")


def _common_python(hosts: list[_Host]) -> str:
    """Return a version of Python that every host has, since Ray needs the same one on all.

    This machine's version is preferred, because the pinned versions of the packages are known to exist for it.
    """
    for version in [f"{sys.version_info[0]}.{sys.version_info[1]}", *VERSIONS]:
        if all(version in host.pythons for host in hosts):
            return version
    have = "; ".join(f"{host.name} has {', '.join(host.pythons) or 'none'}" for host in hosts)
    raise InputError(
        f"The hosts need one version of Python in common, from 3.11 to 3.14: {have}. "
        "Install it on the others, with `uv python install` or pyenv for example."
    )


def _run_doctor(host: _Host, allow_emulation: bool, note: Note) -> str:
    """Run `vmsweep doctor` on a host, and return how the host runs VMs: "kvm" or "emulation"."""
    checks = {check["name"]: check for check in host.rpc.call("nodes.doctor", host.python, allow_emulation)}
    if failed := [check for check in checks.values() if check["status"] == "failed"]:
        raise InputError("\n".join(f"{host.name}: {each['name']}: {each['detail']}. {each['fix']}" for each in failed))
    emulated = checks["KVM"]["status"] != "ok"
    note(f"{host.name}: passed its checks, but can only emulate" if emulated else f"{host.name}: passed its checks")
    return "emulation" if emulated else "kvm"


def _has_running_sweep(cluster: SshClusterConfig, head: _Host) -> bool:
    return any(run["running"] and run["cluster"] == cluster.id for run in head.rpc.call("runs.unfetched"))


def _start_ray(cluster: SshClusterConfig, host: _Host, address: str, head_address: str | None, busy: bool) -> None:
    """Start Ray on a host, unless it runs with the same settings. While a sweep runs (`busy`), no Ray is restarted."""
    wanted = NodeSettings(
        python=host.python,
        label=host_label(host.name),
        token=cluster.token,
        address=address,
        head=head_address,
        ports=cluster.ports,
        accelerator=host.accelerator,
    )
    if busy and host.running_settings:
        # Each sweep brings its own vmsweep, so a node that only has an older one can stay as it is.
        if host.running_settings["address"] != address:
            raise InputError(f"Ray must start anew on {host.name}, and a sweep is running. Wait for it, or cancel it.")
        return
    host.rpc.call("nodes.start", cluster.node_name(host.name), wanted)


def _await_join(cluster: SshClusterConfig, head: _Host, host: _Host) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    label = host_label(host.name)
    # Ray may still list an earlier process of the host, so the process id must match too.
    pid = host.rpc.call("nodes.pid", cluster.node_name(host.name))
    while time.monotonic() < deadline:
        try:
            members = head.rpc.call("nodes.members", cluster.dashboard)
        except ConnectionLost:
            raise
        except InputError:
            members = []
        if any(each["vmsweep/host"] == label and each["vmsweep/process"] == str(pid) for each in members):
            return
        time.sleep(1)
    raise InputError(f"Ray did not start on {host.name}:\n{host.rpc.call('nodes.log', cluster.node_name(host.name))}")
