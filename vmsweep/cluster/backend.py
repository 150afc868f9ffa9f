"""The protocol that each kind of cluster implements.

The rest of vmsweep uses a cluster only through `ClusterBackend`. The table in `kinds.py` lists the implementations.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError

Note = Callable[[str], None]
"""A function of this type shows a message to the user."""


class HeadGone(InputError):
    """The cluster's head does not exist any more, so no sweep is running on it."""


@dataclass(frozen=True)
class ExpectedNode:
    """A machine that belongs to the cluster, whether or not it has joined Ray."""

    label: str
    """This is the `label` in the node's `NodeSettings`, by which it is found among Ray's nodes."""
    name: str
    """`vmsweep cluster status` shows this name."""
    state_if_absent: Literal["starting", "missing"]
    """`vmsweep cluster status` shows this state while Ray does not list the node."""


class ClusterBackend(Protocol):
    """One cluster, with the operations that differ from one kind of cluster to another.

    An implementation inherits from this class, and so gets the defaults that suit a cluster with no bucket or region.
    """

    description: ClassVar[str]
    """These words complete the sentence "NAME is a cluster ..."."""
    option_names: ClassVar[frozenset[str]]
    """These options of `vmsweep cluster up` belong to this kind. The one that is named after the kind selects it."""
    has_own_bucket: ClassVar[bool] = False
    """If this is true, every sweep's results go to a bucket, and the head has credentials of its own for that."""
    config: ClusterConfig
    """A kind keeps its own settings in a subclass of `ClusterConfig`."""

    def __init__(self, config: ClusterConfig) -> None:
        """Take the saved configuration or, for a new cluster, one that has only the common fields."""

    def head_node(self) -> str:
        """Return the name by which the head's RPC server knows its Ray node (see `rpc_server/nodes.py`)."""

    def up(self, options: Mapping[str, Any], dry_run: bool, note: Note) -> None:
        """Create or update the cluster, save its configuration, and return once Ray runs on the head.

        `options` holds only the options that the user gave. A dry run changes nothing, and passes its plan to `note`.
        """

    def down(self, force: bool, note: Note) -> bool:
        """Remove the cluster, and tell whether its configuration may be forgotten. Its sweeps have been stopped."""

    def connect(self) -> AbstractContextManager[RpcClient]:
        """Start an RPC server on the head, and yield a client for it.

        Raises `HeadGone` if there is no head, and `ConnectionLost` if another try may succeed.
        """

    def expected_nodes(self) -> list[ExpectedNode]:
        """List the machines that should be in the cluster. This must work while the head cannot be reached."""

    def results_bucket(self, requested: str | None, sweep_name: str, run: str) -> str | None:
        """Return the URL at which a run keeps its results, after letting the head write there.

        `requested` is the URL that the sweep already has, if any. None means that the results stay on the head.
        """
        return requested

    @classmethod
    def remove_unregistered(cls, name: str, region: str, note: Note) -> bool:
        """Remove from a region a cluster that this machine has no file for, and tell whether this kind did so."""
        return False
