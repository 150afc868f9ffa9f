"""Choose between KVM and emulation."""

import math
import os
import platform

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.stack import AcceleratorName
from vmsweep.records.sandbox.vm_limits import VmSize
from vmsweep.vm_images import jail
from vmsweep.workers.vm import snapshots
from vmsweep.workers.vm.errors import VmLost

PROBE_SECONDS = 120
DEFAULT_TIME_FACTOR = 10.0
ADVICE = (
    "Use a host with KVM or nested virtualization, or pass --allow-emulation (VMSWEEP_ALLOW_EMULATION=1), "
    "which is slow and promises no isolation."
)


def emulation_allowed_by_environment() -> bool:
    return os.environ.get("VMSWEEP_ALLOW_EMULATION", "").lower() in ("1", "true", "yes")


def time_factor(accelerator: AcceleratorName) -> float:
    """Return the number by which time limits are multiplied, to make up for the slowness of emulation."""
    if accelerator == "kvm":
        return 1.0
    text = os.environ.get("VMSWEEP_TIME_FACTOR") or str(DEFAULT_TIME_FACTOR)
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 1 <= factor <= 1000:
        raise InputError(f"VMSWEEP_TIME_FACTOR is {text!r}. Set it to a number from 1 to 1000, or unset it.")
    return factor


async def why_not_kvm() -> str | None:
    """Return the reason why KVM cannot be used, or None if a guest boots on it.

    Only a real boot is proof, because some hosts let /dev/kvm be opened and then run nothing.
    """
    if not os.path.exists(jail.KVM):
        return f"there is no {jail.KVM}"
    try:
        await jail.run(["sh", "-c", f": <> {jail.KVM}"], files={}, max_file_bytes=0, seconds=60, kvm=True)
    except jail.JailError:
        return f"an unprivileged QEMU may not open {jail.KVM}; it should belong to the group kvm, as should you"
    try:
        async with (
            snapshots.base_guest("kvm", VmSize(memory_mib=512, cpus=1, disk_gib=1)) as guest,
            snapshots.booted(guest.hardware, PROBE_SECONDS),
        ):
            return None
    except VmLost as error:
        return str(error).splitlines()[0]


async def choose(allow_emulation: bool) -> AcceleratorName:
    """Choose KVM if it works, or else emulation if that is allowed. Raise `InputError` if neither can be used."""
    reason = await why_not_kvm()
    if reason is None:
        return "kvm"
    if allow_emulation or emulation_allowed_by_environment():
        return "emulation"
    raise InputError(f"KVM cannot start a guest on {platform.node()}: {reason}. {ADVICE}")
