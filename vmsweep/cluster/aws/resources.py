"""Create and remove a cluster's bucket, security group and roles. Both steps can be repeated after a failure."""

import contextlib
import time
from collections.abc import Iterator

from vmsweep.cluster.aws import iam_policy
from vmsweep.cluster.aws.names import IAM_PATH, ROLES, TAG, ResourceNames, tag
from vmsweep.cluster.aws.preflight import account_check
from vmsweep.cluster.aws.preflight.account_check import AccountFacts
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.cluster.backend import Note
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError

TERMINATE_SECONDS = 2400  # A bare-metal instance can take a quarter of an hour.
_INSTANCES_PER_REQUEST = 500
_NOT_TERMINATED = ("pending", "running", "stopping", "stopped", "shutting-down")
_PUBLIC_ACCESS_BLOCKS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")


@contextlib.contextmanager
def _ignoring(*codes: str) -> Iterator[None]:
    """Suppress the AWS errors that have one of these codes."""
    try:
        yield
    except Exception as error:
        if s3.error_code(error) not in codes:
            raise


def create(names: ResourceNames, settings: AwsSettings, facts: AccountFacts) -> str:
    """Create or update the cluster's resources, and return the id of its security group."""
    _create_bucket(names)
    group_id = _create_group(names, settings, facts)
    for role in ROLES:
        _create_role(names, names.role(role), iam_policy.policy(names, role, facts, group_id))
    if settings.spot:
        with _ignoring("InvalidInput", "EntityAlreadyExists"):  # Both codes mean that the account has the role already.
            names.client("iam").create_service_linked_role(AWSServiceName="spot.amazonaws.com")
    return group_id


def _create_role(names: ResourceNames, name: str, policy: str) -> None:
    """Create a role that has this policy, and an instance profile of the same name that holds the role."""
    iam = names.client("iam")
    with _ignoring("EntityAlreadyExists"):
        trust = iam_policy.document(iam_policy.TRUST)
        iam.create_role(RoleName=name, Path=IAM_PATH, AssumeRolePolicyDocument=trust, Tags=names.tags)
    with _ignoring("EntityAlreadyExists"):
        iam.create_instance_profile(InstanceProfileName=name, Path=IAM_PATH, Tags=names.tags)
    profile = iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]
    if iam.get_role(RoleName=name)["Role"]["Path"] != IAM_PATH or profile["Path"] != IAM_PATH:
        raise InputError(f"The role {name} exists, and is not vmsweep's. Give the cluster another name.")
    iam.put_role_policy(RoleName=name, PolicyName="node", PolicyDocument=policy)
    if not profile["Roles"]:
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)


def _create_bucket(names: ResourceNames) -> None:
    client = names.client("s3")
    location = (
        {} if names.region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": names.region}}
    )
    with _ignoring("BucketAlreadyOwnedByYou"):
        client.create_bucket(Bucket=names.bucket, **location)
    client.put_bucket_tagging(Bucket=names.bucket, Tagging={"TagSet": names.tags})
    client.put_public_access_block(
        Bucket=names.bucket, PublicAccessBlockConfiguration=dict.fromkeys(_PUBLIC_ACCESS_BLOCKS, True)
    )
    encrypted = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}
    client.put_bucket_encryption(Bucket=names.bucket, ServerSideEncryptionConfiguration={"Rules": [encrypted]})
    rule = {"Status": "Enabled", "Filter": {"Prefix": ""}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1}}
    client.put_bucket_lifecycle_configuration(Bucket=names.bucket, LifecycleConfiguration={"Rules": [rule]})


def _create_group(names: ResourceNames, settings: AwsSettings, facts: AccountFacts) -> str:
    """Create the security group, make its rules for SSH match the settings, and return its id."""
    ec2 = names.client("ec2")
    if existing := account_check.security_groups(names):
        group = existing[0]
    else:
        tags = [{"ResourceType": "security-group", "Tags": names.tags}]
        group = ec2.create_security_group(
            GroupName=names.security_group, Description="A vmsweep cluster", VpcId=facts.vpc, TagSpecifications=tags
        )
    group_id = str(group["GroupId"])
    between_nodes = {"IpProtocol": "tcp", "FromPort": 0, "ToPort": 65535, "UserIdGroupPairs": [{"GroupId": group_id}]}
    for rule in [between_nodes, *map(_ssh_rule, settings.ssh_from)]:
        with _ignoring("InvalidPermission.Duplicate"):
            retrying = s3.retry_on("InvalidGroup.NotFound")
            retrying(ec2.authorize_security_group_ingress, GroupId=group_id, IpPermissions=[rule])
    old_ssh_rules = [rule for rule in group.get("IpPermissions", []) if rule.get("FromPort") == 22]
    for old in old_ssh_rules:
        networks = [each["CidrIp"] for each in old["IpRanges"]] + [each["CidrIpv6"] for each in old["Ipv6Ranges"]]
        for network in set(networks) - set(settings.ssh_from):
            ec2.revoke_security_group_ingress(GroupId=group_id, IpPermissions=[_ssh_rule(network)])
    return group_id


def _ssh_rule(network: str) -> dict[str, object]:
    source = {"Ipv6Ranges": [{"CidrIpv6": network}]} if ":" in network else {"IpRanges": [{"CidrIp": network}]}
    return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, **source}


def remove(names: ResourceNames, note: Note) -> bool:
    """Remove only what has the cluster's tag or vmsweep's IAM path. Tell whether the bucket stays, for its results."""
    _terminate_instances(names, note)
    for group in account_check.security_groups(names):
        if tag(group, TAG) == names.name:
            retrying = s3.retry_on("DependencyViolation", seconds=300)
            retrying(names.client("ec2").delete_security_group, GroupId=group["GroupId"])
    for role in ROLES:
        _remove_role(names, names.role(role))
    return _clear_bucket(names)


def _terminate_instances(names: ResourceNames, note: Note) -> None:
    """Terminate the cluster's instances, and wait until they have ended.

    botocore's waiter will not do: it gives up on a pending instance, and the head may launch more in the meantime.
    """
    deadline = time.monotonic() + TERMINATE_SECONDS
    requested: set[str] = set()
    while live := [each["InstanceId"] for each in names.instances(*_NOT_TERMINATED)]:
        if time.monotonic() > deadline:
            raise InputError(f"These instances have not ended: {', '.join(live)}. Run this again.")
        if new := sorted(set(live) - requested)[:_INSTANCES_PER_REQUEST]:
            note("Terminating 1 instance" if len(new) == 1 else f"Terminating {len(new)} instances")
            s3.retry_on("InvalidInstanceID.NotFound")(names.client("ec2").terminate_instances, InstanceIds=new)
            requested.update(new)
        else:
            time.sleep(5)


def _remove_role(names: ResourceNames, name: str) -> None:
    iam = names.client("iam")
    with _ignoring("NoSuchEntity"):
        profile = iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]
        if profile["Path"] == IAM_PATH:
            for role in profile["Roles"]:
                iam.remove_role_from_instance_profile(InstanceProfileName=name, RoleName=role["RoleName"])
            iam.delete_instance_profile(InstanceProfileName=name)
    with _ignoring("NoSuchEntity"):
        if iam.get_role(RoleName=name)["Role"]["Path"] == IAM_PATH:
            for policy in iam.list_role_policies(RoleName=name)["PolicyNames"]:
                iam.delete_role_policy(RoleName=name, PolicyName=policy)
            iam.delete_role(RoleName=name)


def _clear_bucket(names: ResourceNames) -> bool:
    """Delete the cluster's working files, and the bucket too if that leaves it empty. Tell whether the bucket stays."""
    client = names.client("s3")
    with _ignoring("NoSuchBucket"):
        for prefix in ("setup/", "cache/", "logs/"):
            _delete_objects(names, prefix)
        if client.list_objects_v2(Bucket=names.bucket, MaxKeys=1)["KeyCount"]:
            return True
        client.delete_bucket(Bucket=names.bucket)
    return False


def _delete_objects(names: ResourceNames, prefix: str) -> None:
    client = names.client("s3")
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=names.bucket, Prefix=prefix):
        if keys := [{"Key": each["Key"]} for each in page.get("Contents", [])]:
            errors = client.delete_objects(Bucket=names.bucket, Delete={"Objects": keys}).get("Errors")
            if errors:
                raise InputError(f"Cannot delete {errors[0]['Key']} from {names.bucket}: {errors[0]['Message']}")
