"""Define the replies that a guest's agent may send. A reply that does not validate is a breach of protocol."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field

from vmsweep.records.sandbox.vm_limits import Resource
from vmsweep.vm_images.guest.network.local_attempts import MAX_PENDING


class GuestReply(BaseModel):
    """The fields that any reply may have. A subclass gives each field a default, since a refusal has only these."""

    model_config = ConfigDict(strict=True)

    error: str | None = None
    message: str = ""
    errno: int = 0


ReplyT = TypeVar("ReplyT", bound=GuestReply)


class UpReply(GuestReply):
    """The reply to `up`, which lists the Compose services that are running."""

    services: list[str] = Field(default_factory=list)


class BuildReply(GuestReply):
    """The reply to `build`. Its payload is the built image's config."""

    layers: list[str | None] = Field(default_factory=list)
    """The layers are listed lowest first. Each is the key of a base image's layer, or None if the layer is new."""


class ReportedAttempt(BaseModel):
    """A look-up, which has no port, or a connection that the guest refused by itself."""

    model_config = ConfigDict(strict=True)

    host: str = Field(max_length=253)
    port: int | None = Field(ge=0, le=65535)


class ReplyWithAttempts(GuestReply):
    """A reply that also reports the network attempts that the guest has handled without the host."""

    attempts: list[ReportedAttempt] = Field(default_factory=list, max_length=MAX_PENDING)
    """This lists the attempts that any container has made since the last such reply."""


class ReplyWithLimits(ReplyWithAttempts):
    """A reply that also names the limits of the whole VM that its containers have run into."""

    exhausted: list[Resource] = Field(default_factory=list, max_length=4)


class ExecReply(ReplyWithLimits):
    """The reply to `exec`, which is sent when the command has ended. Its payload is the command's output."""

    code: int = Field(default=0, ge=0, le=255)
    timed_out: bool = False
    cut: bool = False
    """This tells whether the output was longer than its limit, and was truncated."""
    stdout: int = Field(default=0, ge=0)
    """The first this many bytes of the payload are standard output. The rest is standard error."""

    def texts(self, payload: bytes) -> tuple[str, str]:
        """Split the reply's payload into the text of standard output, and that of standard error."""
        return payload[: self.stdout].decode(errors="replace"), payload[self.stdout :].decode(errors="replace")


class TerminalReadReply(GuestReply):
    """The reply to `terminal_read`. Its payload is the next piece of an interactive command's output."""

    stream: int = Field(default=1, ge=1, le=2)
    code: int | None = Field(default=None, ge=0, le=255)
    """The exit code is set once the command has ended and all its output has been read."""


class AcceptReply(GuestReply):
    """The reply to `accept`, which describes the next connection that a container wants to make."""

    connection: int = 0
    host: str = Field(default="", max_length=1500)
    port: int = Field(default=0, ge=0, le=65535)


class TransferReply(GuestReply):
    """The reply to a read or write of a connection or a pipe, which tells whether the container has closed it."""

    closed: bool = False


class GuestHealth(ReplyWithLimits):
    """The reply to `health`, which reports the state of one service's container and of the guest's resources."""

    stopped: bool = False
    no_shell: bool = False
    out_of_memory: bool = False
    out_of_processes: bool = False
    disk_full: bool = False


class LateWriteReply(GuestReply):
    """The reply to `private_late`, which tells whether a file was written after the last command had ended."""

    late: bool = False


class WaitReply(GuestReply):
    """The reply to `await_files` or `await_port`, which tells whether the thing awaited happened in time."""

    happened: bool = False


class CountReply(GuestReply):
    """The reply to `count_processes`."""

    count: int = Field(default=0, ge=0)
