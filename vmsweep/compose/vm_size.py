"""Read the limits that decide a VM's size, from a compose file and from the user's settings."""

import os
import re
from collections.abc import Mapping
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import sizes
from vmsweep.records.sandbox import vm_limits
from vmsweep.records.sandbox.vm_limits import Resource, SweepLimits, TaskLimits
from vmsweep.records.settings.value_types import limit_pairs

MAX_CPUS = 64
VARIABLE = "VMSWEEP_VM_LIMITS"


def of_task(document: dict[str, Any]) -> TaskLimits:
    """Add up the services' limits on memory and CPUs, and read the `x-vmsweep` options."""
    memory: list[float] = []
    cpus: list[float] = []
    for service in document["services"].values():
        limits = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
        memory.append(sizes.parse(limits.get("memory") or service.get("mem_limit") or 0, "a memory limit") / 2**20)
        cpus.append(_parse_cpus(limits.get("cpus") or service.get("cpus") or service.get("cpu_count") or 0))
    if sum(cpus) > MAX_CPUS:
        raise InputError(f"its services ask for {sum(cpus):g} CPUs, and a VM has at most {MAX_CPUS}")
    unlimited: list[Resource] = ["disk", "processes"]
    if not all(memory):
        unlimited.append("memory")
    if not all(cpus):
        unlimited.append("cpus")
    shared = vm_limits.parse(document.get("x-vmsweep") or {}, "x-vmsweep")
    return TaskLimits(memory_mib=sum(memory), cpus=sum(cpus), unlimited=tuple(unlimited), shared=shared)


def of_user(given: Mapping[str, object]) -> SweepLimits:
    """Return today's defaults, with the limits of the environment's variable and, above those, the `given` ones."""
    from_environment = vm_limits.parse(limit_pairs([os.environ.get(VARIABLE, "")]), VARIABLE)
    return SweepLimits(defaults=vm_limits.DEFAULTS, chosen=from_environment | vm_limits.parse(given, "--vm-limit"))


def _parse_cpus(value: object) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", str(value)):
        raise InputError(f"{value!r} is not a number of CPUs; write one such as 1 or 0.5")
    return float(str(value))
