"""What Ray's launcher is to ask EC2 for, and what a node finds in the bucket when it boots."""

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
from vmsweep.records.nodes import NODE_RESOURCE

PROVIDER = "vmsweep.cluster.aws.on_node.node_provider.Provider"
NODE_MAIN = "vmsweep.cluster.aws.on_node.main"
WORKER_IDLE_MINUTES = 3
_NO_COMMANDS = (
    *("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files"),
)


def user_data(names: ResourceNames, role: str, public_key: str) -> str:
    """Anyone who may describe the instance can read this, so it holds no secret."""
    here = Path(__file__).parent
    values = {"role": role, "bucket": names.bucket, "region": names.region, "key": public_key}
    values["install_system"] = (here.parent / "install-system.sh").read_text()
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join(["#!/bin/bash", *lines, (here / "start-node.sh").read_text()])


def node_config(
    names: ResourceNames, settings: AwsSettings, found: AccountFacts, group: str, role: str, key: str = ""
) -> dict[str, Any]:
    """The arguments of RunInstances, with under `Choices` what differs by instance type."""

    def choice(kind: InstanceType) -> dict[str, Any]:
        nested = {"CpuOptions": {"NestedVirtualization": "enabled"}} if role == "worker" and not kind.metal else {}
        return {"InstanceType": kind.name, "SubnetIds": kind.subnets, **nested}

    disk = {"VolumeSize": settings.disk_gib, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    disk["KmsKeyId"] = "alias/aws/ebs"  # the account's default may be a key that the head has no right to
    config = {
        "Choices": [choice(kind) for kind in (found.workers if role == "worker" else [found.head])],
        "ImageId": found.image,
        "SecurityGroupIds": [group],
        "IamInstanceProfile": {"Name": names.role(role)},
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1, "HttpEndpoint": "enabled"},
        "BlockDeviceMappings": [{"DeviceName": found.root_device, "Ebs": disk}],
        "TagSpecifications": [{"ResourceType": kind, "Tags": names.tags} for kind in ("instance", "volume")],
        "UserData": user_data(names, role, key),
    }
    if role == "worker" and settings.spot:  # one that shuts down is terminated in any case
        return config | {
            "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        }
    return config | {"InstanceInitiatedShutdownBehavior": "terminate"}


def provider_config(names: ResourceNames) -> dict[str, Any]:
    # Nodes set themselves up, so Ray needs no SSH, and may not take a change of settings for a reason to replace them.
    switches = {"cache_stopped_nodes": False, "disable_node_updaters": True, "disable_launch_config_check": True}
    return {"type": "external", "module": PROVIDER, "region": names.region, **switches}


def autoscaling(names: ResourceNames, settings: AwsSettings, found: AccountFacts, group: str) -> dict[str, Any]:
    worker = {"resources": {NODE_RESOURCE: 1}, "min_workers": 0, "max_workers": settings.max_nodes}
    worker["node_config"] = node_config(names, settings, found, group, "worker")
    return {
        "cluster_name": names.group,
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
        **{name: [] for name in _NO_COMMANDS},
    }


def boot_archive(cluster: AwsClusterConfig) -> bytes:
    """An archive that Python runs."""
    names, (listed, contents) = ResourceNames.of(cluster), python_packages.kit()
    node = {"main_module": NODE_MAIN, "bundle": listed, "token": cluster.token, "ports": PORTS, "names": vars(names)}
    with zipfile.ZipFile(result := io.BytesIO(rpc_client.program()), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "import sys\nfrom rpc_server.cloud_boot import main\nmain(*sys.argv)\n")
        archive.writestr("node.json", json.dumps(node))
        for digest, path in contents.sources.items():
            archive.writestr(f"blobs/{digest}", path.read_bytes())
    return result.getvalue()
