"""Time this machine's VMs, for `vmsweep doctor --bench`."""

import asyncio
import contextlib
import importlib.metadata
import os
import platform
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from vmsweep.common import capacity
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.vm_images import guest_system, jail, progress
from vmsweep.vm_images.cache import entries
from vmsweep.workers.doctor import escape_probes
from vmsweep.workers.sandbox.provider import VmSandbox
from vmsweep.workers.sandbox.session import Session
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm import accelerator, qemu

FRESH_VMS = 5
COMMANDS = 20
CPU_ROUNDS = 3
# Under KVM, the loop takes some tenths of a second. An emulated guest is given fewer iterations.
CPU_ITERATIONS = {"kvm": 2_000_000, "emulation": 300_000}
IDLE_VMS = 3
IDLE_SECONDS = 5


@dataclass(frozen=True)
class Timing:
    """A summary of the seconds that several tries took."""

    median: float
    least: float
    most: float
    tries: int

    def __str__(self) -> str:
        median, least, most = (f"{seconds * 1000:,.0f}" for seconds in (self.median, self.least, self.most))
        return f"{median} ms (median of {self.tries}; {least} to {most})"


@dataclass(frozen=True)
class MachineTimings:
    """The figures that `vmsweep doctor --bench` prints."""

    machine: dict[str, str]
    """This describes the machine, so that a reader can judge the figures. It has no host or user name, path or key."""
    fresh_vm: Timing
    command: Timing
    cpu_in_vm: Timing
    cpu_on_host: Timing
    idle_private_mb: float

    def text(self) -> str:
        """Lay the figures out as a Markdown code block."""
        rows = self.machine | {
            "Fresh VM, to its first result": str(self.fresh_vm),
            "Command (bash -c 'echo hi')": str(self.command),
            "CPU-bound work in a VM": str(self.cpu_in_vm),
            "The same work on the host": str(self.cpu_on_host),
            "VM's time over the host's": f"{self.cpu_in_vm.median / self.cpu_on_host.median:.2f}",
            "Idle VM's private memory": f"{self.idle_private_mb:.0f} MB (median of {IDLE_VMS})",
        }
        return "\n".join(["```", *(f"{name:31} {value}" for name, value in rows.items()), "```"])


async def measure(allow_emulation: bool) -> MachineTimings:
    """Time the default sandbox, using it as an episode does. Its build and its first VM are not timed."""
    host = SharedState(allow_emulation=allow_emulation)
    try:
        chosen = await host.accelerator()
        machine = await _describe_machine(chosen)
        stack = await host.pin(host.reader().read(None, metadata={}, task_folder=None))

        @contextlib.asynccontextmanager
        async def fresh() -> AsyncIterator[VmSandbox]:
            session = await Session.open(host, stack, NetworkPolicy.parse("none"))
            try:
                sandbox = VmSandbox(session, "default")
                await _time_command(sandbox, ["true"], expected="")
                yield sandbox
            finally:
                await session.close(interrupted=True)

        async with fresh() as sandbox:
            progress.report("Timing commands, CPU-bound work, and fresh and idle VMs ...")
            commands = [await _time_command(sandbox, ["bash", "-c", "echo hi"], expected="hi") for _ in range(COMMANDS)]
            in_vm, on_host = await _time_cpu_loop(sandbox, CPU_ITERATIONS[chosen])

        starts = []
        for _ in range(FRESH_VMS):
            start = time.perf_counter()
            async with fresh():
                starts.append(time.perf_counter() - start)

        # A page counts as private while only one process maps it, so several VMs must share the snapshot.
        async with contextlib.AsyncExitStack() as running:
            idle = [await running.enter_async_context(fresh()) for _ in range(IDLE_VMS)]
            await asyncio.sleep(IDLE_SECONDS)
            private = statistics.median(escape_probes.qemu_of(each).memory_full_info().uss for each in idle)
    finally:
        await host.release()
    return MachineTimings(
        machine=machine,
        fresh_vm=_summarize(starts),
        command=_summarize(commands),
        cpu_in_vm=_summarize(in_vm),
        cpu_on_host=_summarize(on_host),
        idle_private_mb=private / 1e6,
    )


async def _time_cpu_loop(sandbox: VmSandbox, iterations: int) -> tuple[list[float], list[float]]:
    """Return the times of one CPU-bound loop in the VM, and its times on the host.

    The runs alternate, and both sides use the same static program, so that only the VM makes a difference.
    """
    busybox = await guest_system.busybox()
    await sandbox.write_file("/tmp/busybox", busybox)
    await _time_command(sandbox, ["chmod", "+x", "/tmp/busybox"], expected="")

    def loop(count: int) -> list[str]:
        return ["awk", f"BEGIN {{ while (i < {count}) sum += i++ % 7; print i + 0 }}"]

    with tempfile.NamedTemporaryFile(dir=entries.root(), delete=False) as file:
        program = Path(file.name)

    async def in_vm(count: int) -> float:
        return await _time_command(sandbox, ["/tmp/busybox", *loop(count)], expected=str(count))

    async def on_host(count: int) -> float:
        start = time.perf_counter()
        await jail.run(["/in/busybox", *loop(count)], files={"busybox": program}, max_file_bytes=0, seconds=600)
        return time.perf_counter() - start

    async def without_startup(run: Callable[[int], Awaitable[float]]) -> float:
        """Time the loop, less the program's start-up, which is taken as the faster of two runs of an empty loop."""
        starting = min(await run(0), await run(0))
        return await run(iterations) - starting

    try:
        program.write_bytes(busybox)
        program.chmod(0o555)
        rounds = [(await without_startup(in_vm), await without_startup(on_host)) for _ in range(CPU_ROUNDS)]
    finally:
        program.unlink()
    return [vm for vm, _ in rounds], [host for _, host in rounds]


async def _time_command(sandbox: VmSandbox, command: list[str], expected: str) -> float:
    """Return the seconds that the command took, by the host's clock. A command that failed is never timed."""
    start = time.perf_counter()
    result = await sandbox.exec(command, timeout=600)
    seconds = time.perf_counter() - start
    if not result.success or result.stdout.strip() != expected:
        raise RuntimeError(f"{command[0]} ended with {result.returncode}: {result.stdout + result.stderr:.300}")
    return seconds


def _summarize(seconds: list[float]) -> Timing:
    return Timing(statistics.median(seconds), min(seconds), max(seconds), len(seconds))


async def _describe_machine(chosen: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in pairs}
    virtual = "hypervisor" in cpu.get("flags", "").split()
    try:
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        system = "Linux"
    return {
        "vmsweep": f"{importlib.metadata.version('vmsweep')}, on Python {platform.python_version()}",
        "System": f"{system}, kernel {platform.release()}, {'itself a VM' if virtual else 'on bare metal'}",
        "Processor": cpu.get("model name", "unknown"),
        "Cores": f"{capacity.cores()} usable of {os.cpu_count()}, with a load of {os.getloadavg()[0]:.1f} beforehand",
        "Memory": f"{capacity.memory_mib() / 1024:.1f} GiB usable of {psutil.virtual_memory().total / 2**30:.1f}",
        "QEMU": qemu.version().removeprefix("QEMU emulator version "),
        "Accelerator": "KVM" if chosen == "kvm" else f"emulation, because {await accelerator.why_not_kvm()}",
    }
