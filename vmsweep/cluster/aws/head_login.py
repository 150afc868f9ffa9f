"""Find a cluster's head, and log in to it."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from vmsweep.cluster.aws import names as naming
from vmsweep.cluster.aws.names import ID_TAG, USER, ResourceNames, tag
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
    form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    return Ed25519PrivateKey.generate().private_bytes(*form).decode()


def key(cluster: AwsClusterConfig) -> paramiko.PKey:
    return paramiko.Ed25519Key.from_private_key(io.StringIO(cluster.ssh_key))


def account(region: str, expected: str | None = None) -> str:
    """In another account a cluster would seem to be gone, while it goes on costing money."""
    found = str(naming.client("sts", region).get_caller_identity()["Account"])
    if expected not in (None, found):
        raise InputError(f"The cluster is in the AWS account {expected}, and your credentials are for {found}.")
    return found


def head(names: ResourceNames) -> dict[str, Any] | None:
    live = names.instances("pending", "running")
    return next((each for each in live if (tag(each, "ray-node-type"), tag(each, ID_TAG)) == ("head", names.id)), None)


@contextlib.contextmanager
def connect(cluster: AwsClusterConfig) -> Iterator[RpcClient]:
    """Its host key comes through the bucket, where only the head may put it."""
    names = ResourceNames.of(cluster)
    try:
        with s3.explained(f"find the head of {cluster.name}"):
            account(names.region, names.account)
            if not (instance := head(names)):
                raise HeadGone(
                    f"The cluster {cluster.name} has shut down. `vmsweep cluster up {cluster.name}` starts it again."
                )
            found = names.place("setup").get("head.json")
    except Unavailable as error:
        raise ConnectionLost(str(error)) from None
    if not found or (told := json.loads(found[0]))["instance"] != instance["InstanceId"]:
        raise HeadBooting(f"The head of {cluster.name} is still setting itself up.")
    address = instance.get("PublicIpAddress") or instance["PrivateIpAddress"]
    with contextlib.ExitStack() as stack:
        try:
            target = Target(f"the head of {cluster.name}", address, 22, USER, {}, [])
            transport = stack.enter_context(connecting.with_keys(target, key(cluster), told["host_key"]))
        except ConnectionLost as error:
            hint = f"If your address has changed, run: vmsweep cluster up {cluster.name} --ssh-from ADDRESS."
            raise ConnectionLost(f"{error} {hint}") from None
        yield connecting.start_rpc_server(transport, target.name)
