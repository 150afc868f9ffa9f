"""Work out the size of the VM that a set of services needs."""

import math
import re
from typing import Any

from vmsweep.common import sizes
from vmsweep.common.errors import InputError, unknown
from vmsweep.records.sandbox.stack import VmSize

GUEST_MIB = 512  # The guest's kernel, Docker and the agent need this much.
UNLIMITED_MIB = 1536  # All the services that name no limit share this much.
STEP_MIB = 512  # Memory is rounded up to this step, since each distinct size needs a boot of its own.
DEFAULT_DISK_GIB = 16
MAX_CPUS = 64
MAX_DISK_GIB = 1024


def size_of(document: dict[str, Any]) -> VmSize:
    """Add up the services' limits on memory and CPUs, and take the disk's size from the `x-vmsweep` options."""
    memory: list[float] = []
    cpus = 0.0
    for service in document["services"].values():
        limits = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
        memory.append(sizes.parse(limits.get("memory") or service.get("mem_limit") or 0, "a memory limit") / 2**20)
        cpus += _parse_cpus(limits.get("cpus") or service.get("cpus") or service.get("cpu_count") or 0)
    needed = GUEST_MIB + sum(memory) + (0 if all(memory) else UNLIMITED_MIB)
    if cpus > MAX_CPUS:
        raise InputError(f"its services ask for {cpus:g} CPUs, and a VM has at most {MAX_CPUS}")

    return VmSize(
        memory_mib=math.ceil(needed / STEP_MIB) * STEP_MIB,
        cpus=max(1, math.ceil(cpus)),
        disk_gib=_disk_gib(document.get("x-vmsweep") or {}),
    )


def _disk_gib(options: dict[str, Any]) -> int:
    if unknown_names := options.keys() - {"disk"}:
        raise unknown("x-vmsweep option", min(unknown_names), ["disk"])
    if "disk" not in options:
        return DEFAULT_DISK_GIB
    disk_gib = math.ceil(sizes.parse(options["disk"], "x-vmsweep.disk") / 2**30)
    if not 1 <= disk_gib <= MAX_DISK_GIB:
        raise InputError(f"x-vmsweep.disk must be from 1g to {MAX_DISK_GIB}g")
    return disk_gib


def _parse_cpus(value: object) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", str(value)):
        raise InputError(f"{value!r} is not a number of CPUs; write one such as 1 or 0.5")
    return float(str(value))
