"""Define the ways in which a VM, or one request to it, can fail."""

from vmsweep.common.errors import MachineFault


class VmLost(MachineFault):
    """The VM failed on the host's side: QEMU was killed or frozen, or could not start."""


def moved(resource: str) -> VmLost:
    return VmLost(f"it was moved, because its node was running out of {resource}")


class GuestFailed(MachineFault):
    """The guest halted, stalled or broke protocol, in a QEMU that was healthy."""


class GuestRefused(MachineFault):
    """The guest's agent could not carry out one request. `kind` is that of the agent's `RequestRefused`."""

    def __init__(self, kind: str, message: str, errno: int) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno
