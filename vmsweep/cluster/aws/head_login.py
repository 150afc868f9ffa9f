"""Find a cluster's head, and log in to it."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from vmsweep.cluster.aws.names import ID_TAG, USER, ResourceNames, client, tag
from vmsweep.cluster.aws.settings import AwsClusterConfig
from vmsweep.cluster.backend import HeadGone
from vmsweep.cluster.ssh import connecting
from vmsweep.cluster.ssh.config import Target
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError, Unavailable


class HeadBooting(ConnectionLost):
    """The head cannot be reached yet."""


def new_key() -> str:
    """Generate a private SSH key, in OpenSSH's text form."""
    key = Ed25519PrivateKey.generate()
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    ).decode()


def private_key(cluster: AwsClusterConfig) -> paramiko.PKey:
    return paramiko.Ed25519Key.from_private_key(io.StringIO(cluster.ssh_key))


def current_account(region: str, expected: str | None = None) -> str:
    """Return the account of the user's credentials, or raise `InputError` if it is not the expected one.

    From another account, a cluster would seem to be gone while it goes on costing money.
    """
    found = str(client("sts", region).get_caller_identity()["Account"])
    if expected not in (None, found):
        raise InputError(f"The cluster is in the AWS account {expected}, and your credentials are for {found}.")
    return found


def find_head(names: ResourceNames) -> dict[str, Any] | None:
    """Return EC2's description of the cluster's head, or None if no head is starting or running."""
    for instance in names.instances("pending", "running"):
        if tag(instance, "ray-node-type") == "head" and tag(instance, ID_TAG) == names.id:
            return instance
    return None


@contextlib.contextmanager
def connect(cluster: AwsClusterConfig) -> Iterator[RpcClient]:
    """Log in to the head, and yield a client for an RPC server there.

    The head's SSH host key comes through the bucket, where only the head may write it.
    """
    names = ResourceNames.of(cluster)
    try:
        with s3.explain_errors(f"find the head of {cluster.name}"):
            current_account(names.region, expected=names.account)
            instance = find_head(names)
            if not instance:
                raise HeadGone(
                    f"The cluster {cluster.name} has shut down. `vmsweep cluster up {cluster.name}` starts it again."
                )
            stored = names.s3_prefix("setup").get("head.json")
    except Unavailable as error:
        raise ConnectionLost(str(error)) from None
    published = json.loads(stored[0]) if stored else {}
    if published.get("instance") != instance["InstanceId"]:  # The file is missing, or is an earlier head's.
        raise HeadBooting(f"The head of {cluster.name} is still setting itself up.")
    address = instance.get("PublicIpAddress") or instance["PrivateIpAddress"]
    with contextlib.ExitStack() as stack:
        try:
            target = Target(
                name=f"the head of {cluster.name}", host=address, port=22, user=USER, options={}, identities=[]
            )
            transport = stack.enter_context(connecting.with_keys(target, private_key(cluster), published["host_key"]))
        except ConnectionLost as error:
            hint = f"If your address has changed, run: vmsweep cluster up {cluster.name} --ssh-from ADDRESS."
            raise ConnectionLost(f"{error} {hint}") from None
        yield connecting.start_rpc_server(transport, target.name)
