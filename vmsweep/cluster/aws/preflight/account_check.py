"""Check a cluster's settings against the account, before anything is created."""

import ipaddress
from dataclasses import dataclass
from typing import Any

from vmsweep.cluster.aws.names import ID_TAG, ResourceNames, tag
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError

DEBIAN = "136693071363"  # the account that publishes Debian's images
WIDEST = {4: 8, 6: 32}  # prefix of a network that may log in


@dataclass(frozen=True)
class InstanceType:
    """An instance type, and the subnets in whose zones it is offered."""

    name: str
    cores: int
    memory_mib: int
    metal: bool
    subnets: list[str]
    zones: list[str]


@dataclass(frozen=True)
class AccountFacts:
    vpc: str
    image: str
    root_device: str
    head: InstanceType
    workers: list[InstanceType]
    public_addresses: bool
    """Whether a node may get a public IPv4 address, which AWS charges for."""


def network(text: str) -> str:
    try:
        found = ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise InputError(f"--ssh-from {text} is not an address or a network, such as 198.51.100.7/32.") from None
    if found.prefixlen < WIDEST[found.version]:
        raise InputError(f"--ssh-from {text} would open SSH to much of the internet. Give your own address or network.")
    return str(found)


def survey(names: ResourceNames, settings: AwsSettings) -> AccountFacts:
    ec2 = names.client("ec2")
    chosen = {"SubnetIds": settings.subnets} if settings.subnets else {}
    subnets = [each for each in ec2.describe_subnets(**chosen)["Subnets"] if chosen or each["DefaultForAz"]]
    if len(vpcs := {each["VpcId"] for each in subnets}) != 1:
        raise InputError(
            f"Give --subnet with subnets of one VPC. {'' if chosen else f'{names.region} has no default one.'}"
        )
    workers = [_kind(ec2, name, subnets, settings, worker=True) for name in settings.instance_types]
    head = _kind(ec2, settings.head_type, subnets, settings, worker=False)
    debian = {"Owners": [DEBIAN], "Filters": [{"Name": "name", "Values": ["debian-13-amd64-*"]}]}
    images = ec2.describe_images(**({"ImageIds": [settings.ami]} if settings.ami else debian))["Images"]
    if not (images := [each for each in images if each["Architecture"] == "x86_64"]):
        raise InputError(f"{names.region} has no x86-64 image {settings.ami or 'of Debian 13'}. Give one with --ami.")
    image = max(images, key=lambda each: each["CreationDate"])
    for group in groups(names):
        if tag(group, ID_TAG) != names.id:
            raise InputError(
                f"{names.region} already has the security group {names.group}, which was not made from this machine. "
                f"Use another name or, if it is left over: vmsweep cluster down {names.name} --region {names.region}"
            )
        if group["VpcId"] not in vpcs:
            raise InputError(
                f"The cluster is in {group['VpcId']}. To move it, first run: vmsweep cluster down {names.name}"
            )
    public = any(each["MapPublicIpOnLaunch"] for each in subnets)
    return AccountFacts(vpcs.pop(), image["ImageId"], image["RootDeviceName"], head, workers, public)


def groups(names: ResourceNames) -> list[dict[str, Any]]:
    found = names.client("ec2").describe_security_groups(Filters=[{"Name": "group-name", "Values": [names.group]}])
    return list(found["SecurityGroups"])


def _kind(ec2: Any, name: str, subnets: list[dict[str, Any]], settings: AwsSettings, worker: bool) -> InstanceType:
    flag = "--instance-type" if worker else "--head-type"
    try:
        described = ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
    except ec2.exceptions.ClientError as error:
        if s3.code(error) not in ("InvalidInstanceType", "InvalidInstanceType.NotFound", "InvalidParameterValue"):
            raise
        described = []
    only = [{"Name": "instance-type", "Values": [name]}]
    offers = ec2.describe_instance_type_offerings(LocationType="availability-zone", Filters=only)
    zones = {each["Location"] for each in offers["InstanceTypeOfferings"]}
    zones &= {each["AvailabilityZone"] for each in subnets}
    usable = [each["SubnetId"] for each in subnets if each["AvailabilityZone"] in zones]
    if not (described and usable):
        raise InputError(f"{name} is not offered in the cluster's zones of {settings.region}. Give another {flag}.")
    (facts,) = described
    metal, processor = facts.get("BareMetal", False), facts["ProcessorInfo"]
    if "x86_64" not in processor["SupportedArchitectures"]:
        raise InputError(f"{name} is not an x86-64 machine. Give another {flag}.")
    if worker and not (metal or "nested-virtualization" in processor.get("SupportedFeatures", [])):
        raise InputError(
            f"{name} cannot run VMs: it is not bare metal, and has no nested virtualization. "
            f"Give another {flag}, of the c8i, m8i or r8i family for example."
        )
    if worker and settings.spot and "spot" not in facts["SupportedUsageClasses"]:
        raise InputError(f"{name} is not offered as a spot instance. Give another {flag}.")
    return InstanceType(
        name, facts["VCpuInfo"]["DefaultVCpus"], facts["MemoryInfo"]["SizeInMiB"], metal, usable, sorted(zones)
    )
