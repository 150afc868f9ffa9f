"""Check a cluster's settings against the account, before anything is created."""

import ipaddress
from dataclasses import dataclass
from typing import Any

from vmsweep.cluster.aws.names import ID_TAG, ResourceNames, tag
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError

DEBIAN_ACCOUNT = "136693071363"
"""This AWS account publishes Debian's images."""
MIN_PREFIX_LENGTH = {4: 8, 6: 32}
"""For each IP version, a network with a shorter prefix is too wide to be allowed to log in."""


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
    """What a cluster's settings resolve to in the user's account."""

    vpc: str
    image: str
    root_device: str
    head: InstanceType
    workers: list[InstanceType]
    public_addresses: bool
    """This is true if a node may get a public IPv4 address, which AWS charges for."""


def parse_network(text: str) -> str:
    """Return a value of `--ssh-from` in CIDR form, or raise `InputError` if it is malformed or too wide."""
    try:
        found = ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise InputError(f"--ssh-from {text} is not an address or a network, such as 198.51.100.7/32.") from None
    if found.prefixlen < MIN_PREFIX_LENGTH[found.version]:
        raise InputError(f"--ssh-from {text} would open SSH to much of the internet. Give your own address or network.")
    return str(found)


def survey(names: ResourceNames, settings: AwsSettings) -> AccountFacts:
    """Look up what the settings refer to, and raise `InputError` if the cluster cannot be made from it."""
    ec2 = names.client("ec2")
    subnets = _subnets(ec2, settings)
    vpc = subnets[0]["VpcId"]
    workers = [_instance_type(ec2, name, subnets, settings, worker=True) for name in settings.instance_types]
    head = _instance_type(ec2, settings.head_type, subnets, settings, worker=False)
    image = _image(ec2, settings)
    _check_existing_group(names, vpc)
    return AccountFacts(
        vpc=vpc,
        image=image["ImageId"],
        root_device=image["RootDeviceName"],
        head=head,
        workers=workers,
        public_addresses=any(subnet["MapPublicIpOnLaunch"] for subnet in subnets),
    )


def _subnets(ec2: Any, settings: AwsSettings) -> list[dict[str, Any]]:
    """Return the subnets that the user chose, or else the default ones. They must all be in one VPC."""
    if settings.subnets:
        subnets = list(ec2.describe_subnets(SubnetIds=settings.subnets)["Subnets"])
    else:
        subnets = [subnet for subnet in ec2.describe_subnets()["Subnets"] if subnet["DefaultForAz"]]
    if len({subnet["VpcId"] for subnet in subnets}) != 1:
        reason = "" if settings.subnets else f"{settings.region} has no default one."
        raise InputError(f"Give --subnet with subnets of one VPC. {reason}")
    return subnets


def _image(ec2: Any, settings: AwsSettings) -> dict[str, Any]:
    """Return the image that the user chose, or else the latest Debian 13."""
    if settings.ami:
        reply = ec2.describe_images(ImageIds=[settings.ami])
    else:
        reply = ec2.describe_images(
            Owners=[DEBIAN_ACCOUNT], Filters=[{"Name": "name", "Values": ["debian-13-amd64-*"]}]
        )
    images: list[dict[str, Any]] = [image for image in reply["Images"] if image["Architecture"] == "x86_64"]
    if not images:
        raise InputError(
            f"{settings.region} has no x86-64 image {settings.ami or 'of Debian 13'}. Give one with --ami."
        )
    return max(images, key=lambda image: image["CreationDate"])


def _check_existing_group(names: ResourceNames, vpc: str) -> None:
    """Refuse to take over a security group that belongs to another cluster of this name, or is in another VPC."""
    for group in security_groups(names):
        if tag(group, ID_TAG) != names.id:
            raise InputError(
                f"{names.region} already has the security group {names.security_group}, "
                "which was not made from this machine. "
                f"Use another name or, if it is left over: vmsweep cluster down {names.name} --region {names.region}"
            )
        if group["VpcId"] != vpc:
            raise InputError(
                f"The cluster is in {group['VpcId']}. To move it, first run: vmsweep cluster down {names.name}"
            )


def security_groups(names: ResourceNames) -> list[dict[str, Any]]:
    """List the security groups that have the cluster's name, whoever made them."""
    found = names.client("ec2").describe_security_groups(
        Filters=[{"Name": "group-name", "Values": [names.security_group]}]
    )
    return list(found["SecurityGroups"])


def _instance_type(
    ec2: Any, name: str, subnets: list[dict[str, Any]], settings: AwsSettings, worker: bool
) -> InstanceType:
    """Describe an instance type, or raise `InputError` if it cannot serve as a worker or as the head."""
    flag = "--instance-type" if worker else "--head-type"
    try:
        described = ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
    except ec2.exceptions.ClientError as error:
        if s3.error_code(error) not in ("InvalidInstanceType", "InvalidInstanceType.NotFound", "InvalidParameterValue"):
            raise
        described = []
    filters = [{"Name": "instance-type", "Values": [name]}]
    offers = ec2.describe_instance_type_offerings(LocationType="availability-zone", Filters=filters)
    zones = {each["Location"] for each in offers["InstanceTypeOfferings"]}
    zones &= {each["AvailabilityZone"] for each in subnets}
    usable = [each["SubnetId"] for each in subnets if each["AvailabilityZone"] in zones]
    if not (described and usable):
        raise InputError(f"{name} is not offered in the cluster's zones of {settings.region}. Give another {flag}.")
    (facts,) = described
    metal = facts.get("BareMetal", False)
    processor = facts["ProcessorInfo"]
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
        name=name,
        cores=facts["VCpuInfo"]["DefaultVCpus"],
        memory_mib=facts["MemoryInfo"]["SizeInMiB"],
        metal=metal,
        subnets=usable,
        zones=sorted(zones),
    )
