"""Describe what a client sends to the driver that it starts on a cluster's head."""

from dataclasses import dataclass, field

from vmsweep.cluster.rpc_server.software import Bundle
from vmsweep.driver.operations.operation import Operation
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.terminal import ShellOptions
from vmsweep.remote.same_data import CellOutline


@dataclass(frozen=True)
class ServeShell:
    """Start the VM of `vmsweep shell` on a worker, and relay its input and output."""

    settings: Settings
    folder: str
    """This is the absolute path of the sweep's folder on the client."""
    sandbox: str
    """This is the key of one of the sweep's stored stacks."""
    options: ShellOptions


@dataclass(frozen=True, kw_only=True)
class Order:
    """The client pickles an order, and `head_main.py` reads it and carries it out."""

    operation: Operation | ServeShell
    bundle: Bundle
    client_folder: str
    """The command was typed in this folder, so relative paths start there."""
    ray_address: str | None
    is_our_cluster: bool
    """`vmsweep cluster up` made the cluster, as opposed to the user running a Ray of their own."""
    bucket: str | None = None
    outline: list[CellOutline] = field(default_factory=list)
    """The client's tasks loaded these rows and prompts, and the cluster's tasks must load the same."""
