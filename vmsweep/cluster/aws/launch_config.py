"""Build the configuration of Ray's autoscaler, and the script and the archive with which a node boots."""

import io
import json
import shlex
import zipfile
from pathlib import Path
from typing import Any

from vmsweep.cluster.aws.names import PORTS, ResourceNames
from vmsweep.cluster.aws.preflight.account_check import AccountFacts, InstanceType
from vmsweep.cluster.aws.settings import AwsClusterConfig, AwsSettings
from vmsweep.cluster.transport import python_packages, rpc_client
from vmsweep.records.ray_cluster import NODE_RESOURCE

PROVIDER = "vmsweep.cluster.aws.on_node.node_provider.Provider"
NODE_MAIN = "vmsweep.cluster.aws.on_node.main"
WORKER_IDLE_MINUTES = 3
_REQUIRED_BUT_UNUSED_LISTS = (
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
    "cluster_synced_files",
)


def user_data(names: ResourceNames, role: str, public_key: str) -> str:
    """Return a node's boot script. Anyone who may describe the instance can read it, so it holds no secret."""
    here = Path(__file__).parent
    values = {"role": role, "bucket": names.bucket, "region": names.region, "key": public_key}
    values["install_system"] = (here.parent / "install-system.sh").read_text()
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join(["#!/bin/bash", *lines, (here / "start-node.sh").read_text()])


def node_config(
    names: ResourceNames, settings: AwsSettings, facts: AccountFacts, group_id: str, role: str, public_key: str = ""
) -> dict[str, Any]:
    """Return the arguments of RunInstances for the role "head" or "worker".

    The extra key `Choices` lists the arguments that differ by instance type. `on_node/node_provider.py` tries them in
    turn.
    """

    def choice(instance_type: InstanceType) -> dict[str, Any]:
        nested = (
            {"CpuOptions": {"NestedVirtualization": "enabled"}} if role == "worker" and not instance_type.metal else {}
        )
        return {"InstanceType": instance_type.name, "SubnetIds": instance_type.subnets, **nested}

    instance_types = facts.workers if role == "worker" else [facts.head]
    disk = {"VolumeSize": settings.disk_gib, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    disk["KmsKeyId"] = "alias/aws/ebs"  # The account's default may be a key that the head has no right to use.
    config = {
        "Choices": [choice(each) for each in instance_types],
        "ImageId": facts.image,
        "SecurityGroupIds": [group_id],
        "IamInstanceProfile": {"Name": names.role(role)},
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1, "HttpEndpoint": "enabled"},
        "BlockDeviceMappings": [{"DeviceName": facts.root_device, "Ebs": disk}],
        "TagSpecifications": [{"ResourceType": kind, "Tags": names.tags} for kind in ("instance", "volume")],
        "UserData": user_data(names, role, public_key),
    }
    if role == "worker" and settings.spot:  # A spot instance that shuts down is always terminated.
        return config | {
            "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        }
    return config | {"InstanceInitiatedShutdownBehavior": "terminate"}


def provider_config(names: ResourceNames) -> dict[str, Any]:
    """Return the `provider` section of the autoscaler's configuration."""
    # Nodes set themselves up, so Ray needs no SSH, and may not take a change of settings for a reason to replace them.
    switches = {"cache_stopped_nodes": False, "disable_node_updaters": True, "disable_launch_config_check": True}
    return {"type": "external", "module": PROVIDER, "region": names.region, **switches}


def autoscaling(names: ResourceNames, settings: AwsSettings, facts: AccountFacts, group_id: str) -> dict[str, Any]:
    """Return the whole configuration of Ray's autoscaler."""
    worker = {"resources": {NODE_RESOURCE: 1}, "min_workers": 0, "max_workers": settings.max_nodes}
    worker["node_config"] = node_config(names, settings, facts, group_id, role="worker")
    return {
        "cluster_name": names.security_group,
        "max_workers": settings.max_nodes,
        "upscaling_speed": settings.max_nodes,
        "idle_timeout_minutes": min(WORKER_IDLE_MINUTES, settings.idle_minutes / 4),
        "provider": provider_config(names),
        "available_node_types": {
            "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": worker,
        },
        "head_node_type": "head",
        "auth": {},
        "file_mounts": {},
        **{name: [] for name in _REQUIRED_BUT_UNUSED_LISTS},
    }


def boot_archive(cluster: AwsClusterConfig) -> bytes:
    """Return the zip archive that a node runs with Python to install vmsweep (see `rpc_server/cloud_boot.py`)."""
    names = ResourceNames.of(cluster)
    bundle, contents = python_packages.build_bundle()
    node = {"main_module": NODE_MAIN, "bundle": bundle, "token": cluster.token, "ports": PORTS, "names": vars(names)}
    result = io.BytesIO(rpc_client.program())
    with zipfile.ZipFile(result, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "import sys\nfrom rpc_server.cloud_boot import main\nmain(*sys.argv)\n")
        archive.writestr("node.json", json.dumps(node))
        for digest, path in contents.sources.items():
            archive.writestr(f"blobs/{digest}", path.read_bytes())
    return result.getvalue()
