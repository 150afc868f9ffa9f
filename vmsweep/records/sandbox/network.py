"""The record of a container's attempt to use the network."""

from pydantic import BaseModel, Field


class NetworkAttempt(BaseModel):
    """One attempt of a container to use the network: a connection, or a look-up that no connection followed."""

    time: str
    host: str
    port: int | None
    """None for a look-up."""
    allowed: bool
    address: str | None = None
    """What the filter connected to."""
    problem: str | None = None
    """Why it was refused, or failed."""
    unreachable: bool = Field(default=False, exclude_if=lambda flag: not flag)
    """It was not refused, and failed before anything came back."""
    bytes_sent: int = 0
    bytes_received: int = 0

    @property
    def blocked(self) -> bool:
        """Whether a policy refused it."""
        return not self.allowed and not self.unreachable

    @property
    def target(self) -> str:
        """The host and any port, as `--network` takes them."""
        return self.host if self.port is None else f"{self.host}:{self.port}"
