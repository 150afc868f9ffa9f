"""The error that the guest agent raises for a request that it cannot carry out."""


class RequestRefused(Exception):
    """The guest agent cannot carry out a request, and reports this error to the host.

    `kind` is `os` (which comes with an errno), `user`, `stopped`, `too_large` or `failed`.
    """

    def __init__(self, kind: str, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.errno = errno
