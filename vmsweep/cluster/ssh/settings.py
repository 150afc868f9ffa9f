"""What is saved about a cluster of SSH hosts."""

import hashlib

from pydantic import Field

from vmsweep.cluster.registry import ClusterConfig


class SshClusterConfig(ClusterConfig):
    hosts: list[str] = Field(default_factory=list)
    """The hosts are listed as the user wrote them. The first one is the head."""
    head_address: str | None = None
    """The other hosts reach the head at this address. None means the address at which SSH reaches the head."""
    allow_emulation: bool = False

    def node_name(self, host: str) -> str:
        """Return the name of a host's node folder. Each host needs its own, since hosts may share a home folder."""
        return f"{self.id}-{host_label(host)}"


def host_label(host: str) -> str:
    """Return a short hash of a host's name, which is valid in a file name and as the value of a Ray label."""
    return hashlib.sha256(host.encode()).hexdigest()[:12]
