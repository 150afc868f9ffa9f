"""Define the ways in which a VM, or one request to it, can fail."""

from subprocess import SubprocessError

from vmsweep.vm_images.jail import JailError


class VmLost(RuntimeError):
    """The VM failed on the host's side: QEMU was killed or frozen, or could not start."""


class GuestFailed(RuntimeError):
    """The guest halted, stalled or broke protocol, in a QEMU that was healthy."""


class GuestRefused(RuntimeError):
    """The guest's agent could not carry out one request. `kind` is that of the agent's `RequestRefused`."""

    def __init__(self, kind: str, message: str, errno: int) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno


# When set-up fails with one of these errors, the cause is the machine, and not a bug in vmsweep.
FAULTS_OF_A_MACHINE = (OSError, MemoryError, ImportError, SubprocessError, JailError, VmLost, GuestFailed, GuestRefused)
