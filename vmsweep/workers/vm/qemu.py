"""Build QEMU's command line and start QEMU in the jail. Every device that a guest can touch is listed here.

This file's text is part of every snapshot's cache key, so any edit makes each node take its snapshots again.
"""

import functools
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmsweep.records.sandbox.stack import AcceleratorName
from vmsweep.records.sandbox.vm_limits import VmSize
from vmsweep.vm_images import jail

PROGRAM = "qemu-system-x86_64"

# The guest is assumed to be hostile, so its own hardening only costs time. Huge pages would make a clone
# copy 2 MiB for each page that it writes. The kernel's statistics of pressure (psi) would keep waking an idle guest.
KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 reboot=t mitigations=off init_on_alloc=0 apparmor=0 audit=0 nokaslr psi=0 "
    "transparent_hugepage=never nowatchdog no_timer_check tsc=reliable cryptomgr.notests sysctl.vm.stat_interval=60"
)

_ACCELERATORS: dict[AcceleratorName, list[str]] = {
    # A guest may not run VMs of its own: nested virtualization is KVM's largest attack surface.
    "kvm": ["-accel", "kvm", "-cpu", "host,vmx=off,svm=off"],
    # Five-level paging and `rep movsb` are slow to emulate.
    "emulation": ["-accel", "tcg,tb-size=128", "-cpu", "max,la57=off,erms=off,fsrm=off"],
}


@dataclass(frozen=True)
class Hardware:
    """The settings and read-only disks that a snapshot and its clones must have in common."""

    accelerator: AcceleratorName
    size: VmSize
    system: Path
    """This folder holds the guest's kernel, initramfs and root disk."""
    agent: Path
    """This folder holds the disk with the agent's code."""
    preload: Path
    """QEMU loads this library first. `workers/density/qemu_preload` says why."""
    task_disks: Sequence[Path] = ()


@dataclass(frozen=True)
class Storage:
    """A VM's own memory and writable disk, each given as the descriptor of an open file."""

    memory: int
    shared: bool
    """This tells whether the guest's writes reach the `memory` file. A clone's writes stay private."""
    disk: int
    backing: Path | None = None
    """For a clone, this is the snapshot's disk, on which `disk` is a copy-on-write overlay."""


@functools.cache
def version() -> str:
    return subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=True).stdout.split("\n")[0]


def start(hardware: Hardware, storage: Storage, monitor: int, channel: int, *, boot: bool) -> jail.Jailed:
    """Start QEMU, with `monitor` and `channel` as the descriptors of its ends of two socket pairs.

    With `boot`, the guest boots its kernel. Otherwise QEMU waits to be sent a snapshot's device state.
    """
    size = hardware.size
    files = {"preload": hardware.preload}
    # Without default devices, the guest has no network card, display, USB, SATA or floppy. No config file is read.
    argv = ["env", "LD_PRELOAD=/in/preload", PROGRAM, "-nodefaults", "-no-user-config", "-display", "none"]
    argv += [
        "-machine",
        "q35,memory-backend=ram,sata=off,smbus=off,usb=off,vmport=off,i8042=off,smm=off,hpet=off",
    ]
    argv += [*_ACCELERATORS[hardware.accelerator], "-smp", str(size.cpus)]
    # Under this seccomp filter, QEMU can start no program, change no user id and set no priority.
    argv += ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]
    # A guest that resets or panics is finished.
    argv += ["-no-reboot"]

    share = "on" if storage.shared else "off"
    memory = f"memory-backend-file,id=ram,size={size.memory_mib}M,mem-path=/proc/self/fd/{storage.memory}"
    argv += ["-object", f"{memory},share={share},dump=off,merge=off"]
    # The balloon is never inflated. The guest only reports its free pages through it, and QEMU gives those back.
    argv += ["-device", "virtio-balloon-pci,free-page-reporting=on"]

    # The monitor and the channel are socket pairs: there is no path or port for anything else to find.
    argv += ["-chardev", f"socket,id=monitor,fd={monitor}", "-mon", "chardev=monitor,mode=control"]
    argv += ["-chardev", f"socket,id=channel,fd={channel}"]
    argv += ["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=channel"]
    # The host reads the console only during a boot, when no task is in the guest yet. After that it leads nowhere.
    argv += [
        "-chardev",
        "stdio,id=console,signal=off" if boot else "null,id=console",
        "-serial",
        "chardev:console",
    ]

    def read_only(name: str, path: Path) -> dict[str, Any]:
        files[name] = path
        return {"driver": "file", "filename": f"/in/{name}", "read-only": True, "locking": "off"}

    # Formats are always named, never probed, and a qcow2 header is never followed to another file.
    backing = None
    if storage.backing:
        backing = {"driver": "qcow2", "file": read_only("backing", storage.backing), "backing": None}
    own = {"driver": "file", "filename": f"/proc/self/fd/{storage.disk}", "locking": "off"}
    disks = [
        read_only("system", hardware.system / "disk"),
        read_only("agent", hardware.agent / "disk"),
        {"driver": "qcow2", "file": own, "backing": backing, "cache": {"no-flush": True}},
        *(read_only(f"disk{number}", path) for number, path in enumerate(hardware.task_disks)),
    ]
    argv += ["-device", "virtio-scsi-pci,num_queues=1"]
    for lun, disk in enumerate(disks):
        argv += ["-blockdev", json.dumps({"node-name": f"lun{lun}", **disk})]
        argv += ["-device", f"scsi-hd,drive=lun{lun},scsi-id=0,lun={lun}"]

    if boot:
        files |= {name: hardware.system / name for name in ("kernel", "initramfs")}
        argv += ["-kernel", "/in/kernel", "-initrd", "/in/initramfs", "-append", KERNEL_ARGUMENTS]
    else:
        argv += ["-incoming", "defer"]

    return jail.Jailed(
        argv,
        files=files,
        fds=[storage.memory, storage.disk, monitor, channel],
        # The guest cannot write past its disk's size. This also holds if it takes over QEMU.
        max_file_bytes=max((size.disk_gib + 1) << 30, size.memory_mib << 20),
        # Memory has such a limit too. QEMU's own share is mostly stacks that it reserves and never touches.
        max_memory_mib=size.memory_mib + 2048 + 64 * size.cpus,
        kvm=hardware.accelerator == "kvm",
    )
