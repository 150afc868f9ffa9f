"""Take snapshots, and restore them as throwaway VMs.

There are two levels. A base snapshot holds the booted guest, with Docker up and no image; there is one per
size. A stack's snapshot starts from it, so a new image costs a `compose up` and no boot.
"""

import asyncio
import contextlib
import functools
import os
import platform
import shutil
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from vmsweep.common import capacity
from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.records.sandbox.stack import AcceleratorName, Stack
from vmsweep.records.sandbox.vm_limits import VmSize
from vmsweep.vm_images import guest_system, jail, progress
from vmsweep.vm_images.cache import cache_store, entries
from vmsweep.vm_images.images.pinning import Builder
from vmsweep.workers.density import governor, qemu_preload, snapshot_memory
from vmsweep.workers.density.seat import TENANT
from vmsweep.workers.vm import qemu, task_disks
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import GuestHealth, GuestReply, UpReply
from vmsweep.workers.vm.standby import Standby

BOOT_SECONDS = 600
UP_SECONDS = 600
DEFAULT_HEALTH_RETRIES = 3  # This is Docker's default.


@dataclass(frozen=True)
class Snapshot:
    """A snapshot that is loaded and ready to clone."""

    entry: cache_store.CacheEntry
    hardware: qemu.Hardware
    memory: int
    """This is the descriptor of the sealed file that holds the guest's memory."""
    state: bytes
    """This is the state of the guest's devices, as QEMU saved it."""
    blank_disk: bytes
    """Each clone's own disk starts as a copy of this empty qcow2 image."""
    standby: Standby

    @property
    def services(self) -> list[str]:
        return list(self.entry.about["services"])

    @property
    def has_shell(self) -> bool:
        return bool(self.entry.about["has_shell"])

    @property
    def first_further_lun(self) -> int:
        return guest_system.FIRST_TASK_LUN + len(self.hardware.task_disks)

    @contextlib.asynccontextmanager
    async def clone(self, further_disks: Sequence[Path] = ()) -> AsyncIterator[Vm]:
        """Yield a fresh VM in the snapshot's state. Nothing that the VM writes outlives the block.

        The VM also gets the read-only `further_disks`, whose unit numbers begin at `first_further_lun`.
        """
        self.entry.touch()
        with contextlib.ExitStack() as owned:
            vm = None if further_disks else await self.standby.take(owned)
            if vm is None:
                vm = owned.enter_context(self._new_vm(further_disks))
                await vm.restore(self.state)
            if not further_disks:
                self.standby.prepare_next(self._new_vm, self.state, self.services[0])
            if tenant := TENANT.get():
                tenant.has_had_vm = True
            yield vm

    @contextlib.contextmanager
    def _new_vm(self, further_disks: Sequence[Path] = ()) -> Iterator[Vm]:
        """Start a QEMU with a private view of the snapshot's memory and disk. It then waits for the devices' state."""
        hardware = replace(self.hardware, task_disks=[*self.hardware.task_disks, *further_disks])
        with jail.scratch_file(entries.root()) as disk:
            disk.write(self.blank_disk)
            storage = qemu.Storage(
                memory=self.memory, shared=False, disk=disk.fileno(), backing=self.entry.path / "disk"
            )
            with Vm(hardware, storage, boot=False) as vm:
                yield vm

    def saveable_copy(self) -> contextlib.AbstractAsyncContextManager[tuple[Vm, qemu.Storage]]:
        """Start a VM in the snapshot's state, with storage of its own, so that `store` can make a further snapshot."""
        return _restored_into_own_storage(self.entry.path, self.hardware)


class ExtraStep(NamedTuple):
    """This step is run in a stack's default service just before its snapshot is taken."""

    key: str
    """The key changes whenever the step's effect does."""
    run: Callable[[Vm, str], Awaitable[None]]


@dataclass(frozen=True)
class BaseGuest:
    """The guest system on this node's hardware, with no task in it."""

    hardware: qemu.Hardware
    key: str
    """The base snapshot is cached under this key."""


@contextlib.asynccontextmanager
async def base_guest(accelerator: AcceleratorName, size: VmSize) -> AsyncIterator[BaseGuest]:
    """Build the guest system and the agent if they are not cached, and keep them in use while the block runs."""
    with (
        contextlib.closing(await guest_system.system()) as system,
        contextlib.closing(await guest_system.agent()) as agent,
        contextlib.closing(await qemu_preload.library()) as preload,
    ):
        # A snapshot is only valid for one QEMU and command line, processor, size and guest.
        machine = [qemu.version(), Path(qemu.__file__).read_text(), accelerator, _processor(accelerator)]
        key = fingerprint([machine, size.model_dump(), system.build, agent.build])
        library = preload.path / qemu_preload.LIBRARY
        yield BaseGuest(qemu.Hardware(accelerator, size, system=system.path, agent=agent.path, preload=library), key)


def _processor(accelerator: AcceleratorName) -> list[str]:
    """Describe the host's kernel and processor, on which a snapshot depends only under KVM."""
    if accelerator == "emulation":
        return []
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return [platform.release(), *(line for line in lines if line.startswith(("model name", "flags")))]


@contextlib.asynccontextmanager
async def load(
    stack: Stack, accelerator: AcceleratorName, builder: Builder, extra: ExtraStep | None = None, slowness: float = 1
) -> AsyncIterator[Snapshot]:
    """Yield the snapshot of a pinned stack with its services running. Take it first if this node has none.

    The VM runs `slowness` times as slowly as its host.
    """
    async with (
        base_guest(accelerator, stack.vm_size(capacity.cores())) as guest,
        task_disks.attach(stack.images, stack.files, builder, stack.mounts) as disks,
    ):
        hardware = replace(guest.hardware, task_disks=disks.paths)

        async def build(folder: Path) -> dict[str, Any]:
            async with governor.current().snapshot_turns, from_base(guest, hardware) as (vm, storage):
                with progress.step(f"Starting {', '.join(stack.image_names)} for a snapshot"):
                    services = await _bring_up(vm, stack, disks, slowness)
                    if extra:
                        await extra.run(vm, stack.default)
                    health, _ = await vm.ask("health", GuestHealth, service=stack.default)
                    await store(vm, storage, folder)
            return {
                "name": ", ".join(stack.image_names),
                "services": services,
                "has_shell": not health.no_shell,
            }

        key = fingerprint([guest.key, stack.key, stack.processes, disks.key, extra and extra.key])
        with contextlib.closing(await cache_store.obtain("snapshot", key, build)) as entry:
            async with _loaded(entry, hardware) as snapshot:
                yield snapshot


@contextlib.asynccontextmanager
async def load_again(key: str, hardware: qemu.Hardware) -> AsyncIterator[Snapshot]:
    """Yield the snapshot that the cache has under this key. The caller must hold that entry while this starts."""

    async def refuse(folder: Path) -> dict[str, Any]:
        raise VmLost("a snapshot was removed from the cache while it was in use")

    with contextlib.closing(await cache_store.obtain("snapshot", key, refuse)) as entry:
        async with _loaded(entry, hardware) as snapshot:
            yield snapshot


@contextlib.asynccontextmanager
async def _loaded(entry: cache_store.CacheEntry, hardware: qemu.Hardware) -> AsyncIterator[Snapshot]:
    async with snapshot_memory.sealed(entry, hardware.size.memory_mib << 20) as fd:
        state = (entry.path / "state").read_bytes()
        blank_disk = await asyncio.to_thread(_blank_disk, hardware.size)
        with contextlib.closing(Standby()) as standby:
            yield Snapshot(entry, hardware, memory=fd, state=state, blank_disk=blank_disk, standby=standby)


async def _bring_up(vm: Vm, stack: Stack, disks: task_disks.TaskDisks, slowness: float) -> list[str]:
    """Start the stack's services, and return the names of those that are running, with the default one first."""
    services = {
        name: with_patient_health_check(service, slowness)
        | {"image": task_disks.guest_name(stack.images[service["image"]])}
        for name, service in stack.compose["services"].items()
    }
    try:
        await disks.register(vm)
        compose = stack.compose | {"services": services}
        reply, _ = await vm.ask(
            "up",
            UpReply,
            seconds=2 * UP_SECONDS,
            compose=compose,
            wait=UP_SECONDS,
            networked=stack.networked,
            processes=stack.processes,
        )
    except (GuestRefused, GuestFailed) as error:
        raise InputError(f"The sandbox's services did not start: {error}") from None
    if stack.default not in reply.services:
        raise InputError(
            f"The sandbox's service {stack.default!r} exited as soon as it started. "
            "Give it a command that keeps running, such as `tail -f /dev/null`."
        )
    return [stack.default, *(name for name in services if name in reply.services and name != stack.default)]


def with_patient_health_check(service: dict[str, Any], slowness: float) -> dict[str, Any]:
    """Give a service's health check more retries in a slow VM, since its author counted on native speed."""
    check = service.get("healthcheck")
    if not check or slowness <= 1:
        return service
    retries = int(check.get("retries") or DEFAULT_HEALTH_RETRIES)
    return service | {"healthcheck": check | {"retries": round(retries * slowness)}}


@contextlib.asynccontextmanager
async def from_base(guest: BaseGuest, hardware: qemu.Hardware) -> AsyncIterator[tuple[Vm, qemu.Storage]]:
    """Yield a VM that is restored from the base snapshot into its own storage, so that it can be saved again.

    `hardware` is the base guest's hardware with the task's disks added. The base snapshot is taken if it is missing.
    """

    async def build(folder: Path) -> dict[str, Any]:
        with progress.step("Booting the guest for a snapshot"):
            async with booted(guest.hardware, BOOT_SECONDS) as (vm, storage):
                await vm.ask("await_engine", GuestReply, seconds=BOOT_SECONDS, wait=BOOT_SECONDS)
                await store(vm, storage, folder)
        return {"name": f"booted guest, {hardware.size.memory_mib} MiB"}

    with contextlib.closing(await cache_store.obtain("snapshot", guest.key, build)) as base:
        async with _restored_into_own_storage(base.path, hardware) as restored:
            yield restored


@contextlib.asynccontextmanager
async def _restored_into_own_storage(folder: Path, hardware: qemu.Hardware) -> AsyncIterator[tuple[Vm, qemu.Storage]]:
    with _own_storage(hardware.size) as (storage, _):
        await snapshot_memory.in_thread(snapshot_memory.fill, storage.memory, folder / "memory")
        await asyncio.to_thread(shutil.copyfile, folder / "disk", f"/proc/self/fd/{storage.disk}")
        with Vm(hardware, storage, boot=False) as vm:
            await vm.restore((folder / "state").read_bytes())
            yield vm, storage


@contextlib.asynccontextmanager
async def booted(hardware: qemu.Hardware, seconds: float) -> AsyncIterator[tuple[Vm, qemu.Storage]]:
    """Boot a new VM, and yield it with its storage once its agent has started."""
    with _own_storage(hardware.size) as (storage, disk):
        disk.write(await asyncio.to_thread(_blank_disk, hardware.size))
        with Vm(hardware, storage, boot=True) as vm:
            await vm.await_boot(seconds)
            yield vm, storage


@contextlib.contextmanager
def _own_storage(size: VmSize) -> Iterator[tuple[qemu.Storage, IO[bytes]]]:
    """Yield blank memory and an empty disk file, which are both discarded when the block ends."""
    ram = snapshot_memory.blank(size.memory_mib << 20)
    try:
        with jail.scratch_file(entries.root()) as disk:
            yield qemu.Storage(memory=ram, shared=True, disk=disk.fileno()), disk
    finally:
        os.close(ram)


async def store(vm: Vm, storage: qemu.Storage, folder: Path) -> None:
    """Stop the VM, and write its device state, memory and disk into a snapshot's folder."""
    (folder / "state").write_bytes(await vm.save())
    await snapshot_memory.in_thread(snapshot_memory.store, storage.memory, folder / "memory")
    await asyncio.to_thread(shutil.copyfile, f"/proc/self/fd/{storage.disk}", folder / "disk")


@functools.cache
def _blank_disk(size: VmSize) -> bytes:
    """Return the bytes of an empty qcow2 image of the VM's disk size."""
    fd = snapshot_memory.blank(0)
    with open(fd, "rb") as disk:
        command = ["qemu-img", "create", "-q", "-f", "qcow2", f"/proc/self/fd/{fd}", f"{size.disk_gib}G"]
        subprocess.run(command, pass_fds=[fd], check=True)
        return disk.read()
