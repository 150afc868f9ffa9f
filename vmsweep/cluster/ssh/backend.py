"""The `ClusterBackend` for a fixed set of hosts that the user can log in to."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from vmsweep.cluster.backend import ClusterBackend, ExpectedNode, Note
from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.ssh import config as ssh_config
from vmsweep.cluster.ssh import connecting, hosts
from vmsweep.cluster.ssh.settings import SshClusterConfig, host_label
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError


class SshBackend(ClusterBackend):
    description = "of SSH hosts"
    option_names = frozenset({"ssh", "head_address", "allow_emulation"})
    config: SshClusterConfig

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config.read_as(SshClusterConfig)

    def head_node(self) -> str:
        return self.config.node_name(self.config.hosts[0])

    def up(self, options: Mapping[str, Any], dry_run: bool, note: Note) -> None:
        config = self.config
        old_hosts = config.hosts
        config.hosts = options.get("ssh", old_hosts)
        config.head_address = options.get("head_address") or config.head_address
        config.allow_emulation = options.get("allow_emulation", config.allow_emulation)
        if old_hosts and old_hosts[0] != config.hosts[0]:
            raise InputError(
                f"The head of {config.name} is {old_hosts[0]}. Name it first or, for another, take the cluster down."
            )
        dropped = [host for host in old_hosts if host not in config.hosts]
        targets = [ssh_config.resolve(host) for host in config.hosts]  # A malformed host is refused here.
        if dry_run:
            for target in targets:
                note(f"Would install vmsweep and start Ray as {target.user} on {target.host}, port {target.port}.")
            for host in dropped:
                note(f"Would stop Ray on {host}.")
            return
        for problem in hosts.down(config, dropped):
            note(f"A host that is no longer listed could not be stopped: {problem}")
        hosts.up(config, note)

    def down(self, force: bool, note: Note) -> bool:
        if problems := hosts.down(self.config, self.config.hosts):
            note("\n".join(problems))
            if not force:
                note("Run this again when they can be reached or, to forget them, add --force.")
                return False
        return True

    @contextlib.contextmanager
    def connect(self) -> Iterator[RpcClient]:
        head = self.config.hosts[0]
        with connecting.connected(head) as transport:
            yield connecting.start_rpc_server(transport, head)

    def expected_nodes(self) -> list[ExpectedNode]:
        return [
            ExpectedNode(label=host_label(host), name=host, state_if_absent="missing") for host in self.config.hosts
        ]
