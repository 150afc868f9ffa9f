"""The shapes of the agent's replies. Anything else is a breach of protocol."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field

from vmsweep.vm_images.guest.network.local_attempts import MAX_PENDING


class GuestReply(BaseModel):
    """A subclass gives every field a default, since a refusal has only these."""

    model_config = ConfigDict(strict=True)

    error: str | None = None
    message: str = ""
    errno: int = 0


R = TypeVar("R", bound=GuestReply)


class Up(GuestReply):
    services: list[str] = Field(default_factory=list)


class Built(GuestReply):
    layers: list[str | None] = Field(default_factory=list)
    """Lowest first: the key of a layer that the build was given, or None for a new one."""


class Attempted(BaseModel):
    """A look-up, which has no port, or a connection that the guest refused by itself."""

    model_config = ConfigDict(strict=True)

    host: str = Field(max_length=253)
    port: int | None = Field(ge=0, le=65535)


class WithAttempts(GuestReply):
    attempts: list[Attempted] = Field(default_factory=list, max_length=MAX_PENDING)
    """The attempts that any container has made since the last such reply."""


class Finished(WithAttempts):
    code: int = Field(default=0, ge=0, le=255)
    timed_out: bool = False
    cut: bool = False
    stdout: int = Field(default=0, ge=0)
    """How much of the payload is standard output. The rest is standard error."""


class Printed(GuestReply):
    stream: int = Field(default=1, ge=1, le=2)
    code: int | None = Field(default=None, ge=0, le=255)
    """Once the command has ended, and all its output has been read."""


class Accepted(GuestReply):
    connection: int = 0
    host: str = Field(default="", max_length=1500)
    port: int = Field(default=0, ge=0, le=65535)


class Flow(GuestReply):
    closed: bool = False


class GuestHealth(WithAttempts):
    stopped: bool = False
    no_shell: bool = False
    out_of_memory: bool = False
    out_of_processes: bool = False
    disk_full: bool = False


class Lateness(GuestReply):
    late: bool = False
