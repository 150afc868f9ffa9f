"""Try, as root in a real VM, what an episode must not be able to do. Each probe has a twin that must work."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from vmsweep.records.sandbox.network import NODE, NetworkPolicy
from vmsweep.workers.sandbox.provider import VmSandbox
from vmsweep.workers.sandbox.session import Session
from vmsweep.workers.sandbox.shared_state import SharedState

ESCAPED = str(Path(__file__).with_name("escaped.yaml"))
_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts")
_JAIL_ROOT = {"bin", "dev", "etc", "in", "lib", "lib64", "proc", "usr"}
# Prints, for each disk, whether a write of its own first block goes through. The guest's flag is cleared first.
_WRITE_DISKS = """
for disk in /dev/sd*; do
    blockdev --setrw $disk
    dd if=$disk of=$disk bs=4096 count=1 iflag=direct oflag=direct conv=notrunc && echo wrote || echo refused
done
"""

ProbeResult = tuple[str, bool, str]
"""A promise, whether it held, and what was seen."""


@contextlib.asynccontextmanager
async def escaped(host: SharedState, network: str = "none") -> AsyncIterator[VmSandbox]:
    policy = NetworkPolicy.parse(network)
    session = await Session.open(host, await host.pin(host.reader().read(ESCAPED, {}, None, not policy.closed)), policy)
    try:
        yield VmSandbox(session, "default")
    finally:
        await session.close(interrupted=True)


def qemu_of(sandbox: VmSandbox) -> psutil.Process:
    (process,) = psutil.Process(sandbox.session.vm.process.pid).children()
    return process


async def _sh(sandbox: VmSandbox, script: str) -> str:
    return (await sandbox.exec(["sh", "-c", script], timeout=120)).stdout.strip()


async def probe(host: SharedState) -> AsyncIterator[ProbeResult]:
    word = secrets.token_hex(8)

    async def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(word.encode())
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        reach = f"bash -c 'cat < /dev/tcp/{NODE}/{port}'"

        async with escaped(host) as sandbox:
            for finding in _jail(qemu_of(sandbox)):
                yield finding
            classes = (await _sh(sandbox, "cat /sys/bus/pci/devices/*/class")).split()
            cards = [each for each in classes if each.startswith("0x02")]
            yield "no network card", bool(classes) and not cards, f"{len(cards)} of {len(classes)} PCI devices"
            disks = (await _sh(sandbox, _WRITE_DISKS)).split()
            yield (
                "read-only images",
                disks.count("wrote") == 1 < len(disks),
                f"{disks.count('wrote')} of {len(disks)} disks writable",
            )
            left = await _sh(sandbox, f"echo {word} > /left; cat /left")
            heard = {"none": await _sh(sandbox, reach)}
        async with escaped(host) as sandbox:
            found = await _sh(sandbox, "cat /left")
            yield (
                "nothing carries over",
                (left, found) == (word, ""),
                f"the next VM {'has' if found else 'lacks'} a file",
            )
        for name, network in [("public", "public"), ("listed", f"127.0.0.1:{port}")]:
            async with escaped(host, network) as sandbox:
                heard[name] = await _sh(sandbox, reach)
    reached = [name for name, text in heard.items() if text == word]
    if reached == ["listed"]:
        yield "network filter", True, "a VM reaches a port of this machine only if its network policy lists that port"
    else:
        policies = ", ".join(reached) or "none of them"
        yield "network filter", False, f"of the policies tried, these let a VM reach a port of this machine: {policies}"


def _jail(qemu: psutil.Process) -> list[ProbeResult]:
    proc = Path(f"/proc/{qemu.pid}")
    status = dict(line.partition(":\t")[::2] for line in (proc / "status").read_text().splitlines())
    confined = 0 not in qemu.uids() and int(status["CapEff"], 16) == 0 and status["Seccomp"] == "2"
    shared = [name for name in _NAMESPACES if os.readlink(proc / "ns" / name) == os.readlink(f"/proc/self/ns/{name}")]
    extra = set(os.listdir(proc / "root")) - _JAIL_ROOT
    variables = qemu.environ().keys() - {"PATH", "PWD"}
    return [
        ("QEMU unprivileged", confined, f"user {qemu.uids().real}, seccomp mode {status['Seccomp']}"),
        ("QEMU's namespaces", not shared, f"shared with this process: {', '.join(shared) or 'none'}"),
        ("QEMU's files", not extra, f"beyond programs and its own disks: {', '.join(extra) or 'none'}"),
        ("QEMU's environment", not variables, f"inherited variables: {', '.join(variables) or 'none'}"),
    ]
