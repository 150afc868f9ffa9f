"""Define the ways in which a VM, or one request to it, can fail."""

from vmsweep.common.errors import MachineFault
from vmsweep.records.sandbox.node_load import Scarce


class VmLost(MachineFault):
    """The VM failed on the host's side: QEMU was killed or frozen, or could not start."""


class VmMoved(VmLost):
    """The VM was ended to make room on its node, which was running out of `resource`."""

    def __init__(self, resource: Scarce) -> None:
        super().__init__(resource)
        self.resource = resource

    def __str__(self) -> str:
        return f"it was moved, because its node was running out of {self.resource}"


class GuestFailed(MachineFault):
    """The guest halted, stalled or broke protocol, in a QEMU that was healthy."""


class GuestRefused(MachineFault):
    """The guest's agent could not carry out one request. `kind` is that of the agent's `RequestRefused`."""

    def __init__(self, kind: str, message: str, errno: int) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno
