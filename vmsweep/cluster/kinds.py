"""The table of the kinds of cluster. To add a kind, implement `ClusterBackend` and list the class here."""

from vmsweep.cluster import registry
from vmsweep.cluster.aws.backend import AwsBackend
from vmsweep.cluster.backend import ClusterBackend
from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.ssh.backend import SshBackend
from vmsweep.common.errors import unknown

BACKENDS: dict[str, type[ClusterBackend]] = {"ssh": SshBackend, "aws": AwsBackend}


def kind_of(config: ClusterConfig) -> str:
    """Return the name of a cluster's kind. A file that does not name its kind is recognised by its settings."""
    if config.kind:
        return config.kind
    return "aws" if getattr(config, "aws", None) else "ssh"


def backend_for(config: ClusterConfig) -> ClusterBackend:
    kind = kind_of(config)
    if kind not in BACKENDS:
        raise unknown("kind of cluster", kind, BACKENDS)
    return BACKENDS[kind](config)


def load(name: str) -> ClusterBackend:
    """Return the backend of a saved cluster, or raise `InputError` if no cluster has this name."""
    return backend_for(registry.load(name))
