"""Record a container's attempts to use the network."""

from pydantic import BaseModel, Field


class NetworkAttempt(BaseModel):
    """An attempt is a container's connection, or a look-up of a name that no connection followed."""

    time: str
    host: str
    port: int | None
    """A look-up has no port."""
    allowed: bool
    address: str | None = None
    """The network filter connected to this address."""
    problem: str | None = None
    """This says why the attempt was refused or failed."""
    unreachable: bool = Field(default=False, exclude_if=lambda flag: not flag)
    """No policy refused the attempt, but it failed before anything came back."""
    bytes_sent: int = 0
    bytes_received: int = 0

    @property
    def blocked(self) -> bool:
        """Tell whether a policy refused the attempt."""
        return not self.allowed and not self.unreachable

    @property
    def target(self) -> str:
        """Return the host and any port, in the form that `--network` takes."""
        return self.host if self.port is None else f"{self.host}:{self.port}"
