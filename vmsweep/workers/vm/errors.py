"""How a VM, or one request to it, can fail."""


class VmLost(RuntimeError):
    """The VM failed on the host's side: QEMU was killed or frozen, or could not start."""


class GuestFailed(RuntimeError):
    """The guest halted, stalled or broke protocol, in a QEMU that was healthy."""


class Refused(RuntimeError):
    """The guest's agent could not carry out one request. `kind` is as in its `Refusal`."""

    def __init__(self, kind: str, message: str, errno: int) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno
