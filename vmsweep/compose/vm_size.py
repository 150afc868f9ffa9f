"""The size of the VM that a set of services needs."""

import math
import re
from typing import Any

from vmsweep.common import sizes
from vmsweep.common.errors import InputError, unknown
from vmsweep.records.sandbox.stack import VmSize

GUEST_MIB = 512  # the kernel, Docker and the agent
UNLIMITED_MIB = 1536  # shared by all services that name no limit
STEP_MIB = 512  # each size needs a boot of its own, so there should be few
DEFAULT_DISK_GIB = 16
MAX_CPUS = 64
MAX_DISK_GIB = 1024


def size_of(document: dict[str, Any]) -> VmSize:
    memory: list[float] = []
    cpus = 0.0
    for service in document["services"].values():
        limits = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
        memory.append(sizes.parse(limits.get("memory") or service.get("mem_limit") or 0, "a memory limit") / 2**20)
        cpus += _number(limits.get("cpus") or service.get("cpus") or service.get("cpu_count") or 0)
    needed = GUEST_MIB + sum(memory) + (0 if all(memory) else UNLIMITED_MIB)
    if cpus > MAX_CPUS:
        raise InputError(f"its services ask for {cpus:g} CPUs, and a VM has at most {MAX_CPUS}")

    options = document.get("x-vmsweep") or {}
    for name in options.keys() - {"disk"}:
        raise unknown("x-vmsweep option", name, ["disk"])
    disk_gib = (
        math.ceil(sizes.parse(options["disk"], "x-vmsweep.disk") / 2**30) if "disk" in options else DEFAULT_DISK_GIB
    )
    if not 1 <= disk_gib <= MAX_DISK_GIB:
        raise InputError(f"x-vmsweep.disk must be from 1g to {MAX_DISK_GIB}g")
    return VmSize(memory_mib=math.ceil(needed / STEP_MIB) * STEP_MIB, cpus=max(1, math.ceil(cpus)), disk_gib=disk_gib)


def _number(value: object) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", str(value)):
        raise InputError(f"{value!r} is not a number of CPUs; write one such as 1 or 0.5")
    return float(str(value))
