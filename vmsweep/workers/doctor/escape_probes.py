"""Try, as root in a real VM, what an episode must not be able to do.

Each probe is paired with a similar action that must succeed, so that a broken probe cannot pass for containment.
"""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from vmsweep.contracts.network_policy import NODE, NetworkPolicy
from vmsweep.workers.sandbox.provider import VmSandbox
from vmsweep.workers.sandbox.session import Session
from vmsweep.workers.sandbox.shared_state import SharedState

ESCAPED = str(Path(__file__).with_name("escaped.yaml"))
_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts")
_JAIL_ROOT = {"bin", "dev", "etc", "in", "lib", "lib64", "proc", "usr"}
_NETWORK_CARD_PCI_CLASS = "0x02"
_SECCOMP_FILTER_MODE = "2"
# For each disk, this script clears the guest's read-only flag, rewrites the first block, and prints whether it could.
_WRITE_DISKS = """
for disk in /dev/sd*; do
    blockdev --setrw $disk
    dd if=$disk of=$disk bs=4096 count=1 iflag=direct oflag=direct conv=notrunc && echo wrote || echo refused
done
"""

ProbeResult = tuple[str, bool, str]
"""A probe's result holds the name of a promise, whether the promise held, and what the probe saw."""


@contextlib.asynccontextmanager
async def escaped(host: SharedState, network: str = "none") -> AsyncIterator[VmSandbox]:
    """Yield a sandbox whose commands run as if they had already escaped from their container into the guest."""
    policy = NetworkPolicy.parse(network)
    stack = host.reader().read(ESCAPED, metadata={}, task_folder=None, networked=not policy.closed)
    session = await Session.open(host, await host.pin(stack), policy)
    try:
        yield VmSandbox(session, "default")
    finally:
        await session.close(interrupted=True)


def qemu_of(sandbox: VmSandbox) -> psutil.Process:
    """Return the sandbox's QEMU process, which is the only child of its jail's process."""
    (process,) = psutil.Process(sandbox.session.vm.process.pid).children()
    return process


async def _sh(sandbox: VmSandbox, script: str) -> str:
    return (await sandbox.exec(["sh", "-c", script], timeout=120)).stdout.strip()


async def probe(host: SharedState) -> AsyncIterator[ProbeResult]:
    """Run every probe, and yield each result. The network probes aim at a server that this function starts."""
    marker = secrets.token_hex(8)

    async def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(marker.encode())
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        reach = f"bash -c 'cat < /dev/tcp/{NODE}/{port}'"

        async with escaped(host) as sandbox:
            for finding in _probe_jail(qemu_of(sandbox)):
                yield finding
            classes = (await _sh(sandbox, "cat /sys/bus/pci/devices/*/class")).split()
            cards = [each for each in classes if each.startswith(_NETWORK_CARD_PCI_CLASS)]
            yield "no network card", bool(classes) and not cards, f"{len(cards)} of {len(classes)} PCI devices"
            disks = (await _sh(sandbox, _WRITE_DISKS)).split()
            writable = disks.count("wrote")  # Only the VM's own scratch disk may be writable.
            yield "read-only images", writable == 1 and len(disks) > 1, f"{writable} of {len(disks)} disks writable"
            written = await _sh(sandbox, f"echo {marker} > /left; cat /left")
            replies = {"none": await _sh(sandbox, reach)}
        async with escaped(host) as sandbox:
            found = await _sh(sandbox, "cat /left")
            yield (
                "nothing carries over",
                (written, found) == (marker, ""),
                f"the next VM {'has' if found else 'lacks'} a file",
            )
        for name, network in [("public", "public"), ("listed", f"127.0.0.1:{port}")]:
            async with escaped(host, network) as sandbox:
                replies[name] = await _sh(sandbox, reach)
    reached = [name for name, text in replies.items() if text == marker]
    if reached == ["listed"]:
        yield "network filter", True, "a VM reaches a port of this machine only if its network policy lists that port"
    else:
        policies = ", ".join(reached) or "none of them"
        yield "network filter", False, f"of the policies tried, these let a VM reach a port of this machine: {policies}"


def _probe_jail(qemu: psutil.Process) -> list[ProbeResult]:
    """Check from /proc that QEMU is unprivileged, and has none of our namespaces, files or variables."""
    proc = Path(f"/proc/{qemu.pid}")
    status = dict(line.partition(":\t")[::2] for line in (proc / "status").read_text().splitlines())
    confined = 0 not in qemu.uids() and int(status["CapEff"], 16) == 0 and status["Seccomp"] == _SECCOMP_FILTER_MODE
    shared = [name for name in _NAMESPACES if os.readlink(proc / "ns" / name) == os.readlink(f"/proc/self/ns/{name}")]
    extra = set(os.listdir(proc / "root")) - _JAIL_ROOT
    variables = qemu.environ().keys() - {"PATH", "PWD", "LD_PRELOAD"}  # vmsweep sets these itself.
    return [
        ("QEMU unprivileged", confined, f"user {qemu.uids().real}, seccomp mode {status['Seccomp']}"),
        ("QEMU's namespaces", not shared, f"shared with this process: {', '.join(shared) or 'none'}"),
        ("QEMU's files", not extra, f"beyond programs and its own disks: {', '.join(extra) or 'none'}"),
        ("QEMU's environment", not variables, f"inherited variables: {', '.join(variables) or 'none'}"),
    ]
