"""Work out a VM's size from three sources: its task, the user's `--vm-limit`, and vmsweep's defaults, in that order."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import BaseModel

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.user_input import sizes

Resource = Literal["memory", "cpus", "disk", "processes"]
Amounts = dict[Resource, int]
"""Memory is in MiB, and disk in GiB."""

DEFAULTS: Amounts = {"memory": 8192, "cpus": 4, "disk": 64, "processes": 16_384}
FORMAT_1_DEFAULTS: Amounts = {"memory": 1536, "cpus": 1, "disk": 16, "processes": 4096}
"""A sweep whose manifest records no limits was begun with these. Every stack's key is computed with them too."""
_RANGES: dict[Resource, tuple[int, int, str]] = {
    "memory": (64, 1 << 20, "a size from 64m to 1t, with its unit, such as 16g"),
    "cpus": (1, 64, "a whole number from 1 to 64"),
    "disk": (1, 1024, "a size from 1g to 1024g, with its unit"),
    "processes": (64, 1_000_000, "a whole number from 64 to 1000000"),
}
_UNIT_BYTES: Amounts = {"memory": 1 << 20, "disk": 1 << 30}

GUEST_MIB = 512  # The guest's kernel, Docker and the agent need this much.
STEP_MIB = 512  # Memory is rounded up to this step, since each distinct size needs a boot of its own.


class VmSize(BaseModel, frozen=True):
    memory_mib: int
    cpus: int
    disk_gib: int


class SweepLimits(BaseModel, frozen=True):
    """These limits apply wherever a task sets none."""

    defaults: Amounts = FORMAT_1_DEFAULTS
    chosen: Amounts = {}
    """The user has given these with `--vm-limit`."""

    @property
    def amounts(self) -> Amounts:
        return self.defaults | self.chosen


class TaskLimits(BaseModel, frozen=True):
    """This holds the limits that one VM's compose file sets."""

    memory_mib: float
    cpus: float
    """These two are the sums over the services that have such a limit."""
    unlimited: tuple[Resource, ...]
    """For each of these resources, some service has no limit of its own."""
    shared: Amounts = {}
    """The file's `x-vmsweep` gives these limits to the services that have none."""

    def size(self, amounts: Amounts) -> VmSize:
        """Return the VM's size, if `amounts` apply where the task sets nothing."""
        amounts = amounts | self.shared
        memory = GUEST_MIB + self.memory_mib + (amounts["memory"] if "memory" in self.unlimited else 0)
        cpus = max(self.cpus, amounts["cpus"] if "cpus" in self.unlimited else 1)
        return VmSize(
            memory_mib=math.ceil(memory / STEP_MIB) * STEP_MIB, cpus=math.ceil(cpus), disk_gib=amounts["disk"]
        )

    def leaves_open(self, resource: Resource) -> bool:
        return resource in self.unlimited and resource not in self.shared


def largest(options: Iterable[VmSize]) -> VmSize:
    """Return the smallest size that is at least as large as each of these, in every respect."""
    listed = [each.model_dump() for each in options]
    return VmSize(**{field: max(each[field] for each in listed) for field in VmSize.model_fields})


def parse(given: Mapping[str, object], source: str) -> Amounts:
    """Read limits as people write them, such as `memory: 16g`. An error says that they came from `source`."""
    amounts: Amounts = {}
    for name, value in given.items():
        resource = next((each for each in _RANGES if each == name), None)
        if resource is None:
            raise unknown(f"{source} option", str(name), _RANGES)
        least, most, expected = _RANGES[resource]
        text = str(value).strip()
        amount: float = 0
        if resource in _UNIT_BYTES:
            amount = sizes.parse(text, f"{source} {name}") / _UNIT_BYTES[resource]
        elif text.isascii() and text.isdecimal() and len(text) < 10:
            amount = int(text)
        # A size with no unit counts bytes, as in Docker. Whoever writes `disk=100` does not mean that.
        if not least <= math.ceil(amount) <= most or amount < least / 1024:
            raise InputError(f"{source} {name} is {text!r}, but must be {expected}.", about=name)
        amounts[resource] = math.ceil(amount)
    return amounts


def as_typed(resource: Resource, amount: int) -> str:
    """Write a limit as `--vm-limit` takes it."""
    if resource == "memory":
        return f"memory={amount}m" if amount % 1024 else f"memory={amount // 1024}g"
    return f"disk={amount}g" if resource == "disk" else f"{resource}={amount}"
