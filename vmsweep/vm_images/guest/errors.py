"""A request that the agent cannot carry out."""


class RequestRefused(Exception):
    """Reported to the host by kind: `os` (with an errno), `user`, `stopped`, `too_large` or `failed`."""

    def __init__(self, kind: str, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno
