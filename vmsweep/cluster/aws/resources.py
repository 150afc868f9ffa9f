"""Create a cluster's bucket, security group and roles, and remove them. Either can be repeated at any point."""

import contextlib
import time
from collections.abc import Callable, Iterator

from vmsweep.cluster.aws import iam_policy
from vmsweep.cluster.aws.names import IAM_PATH, ROLES, TAG, ResourceNames, tag
from vmsweep.cluster.aws.preflight import account_check
from vmsweep.cluster.aws.preflight.account_check import AccountFacts
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError

TERMINATE_SECONDS = 2400  # bare metal can take a quarter of an hour
_LIVE = ("pending", "running", "stopping", "stopped", "shutting-down")
_BLOCKS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")


@contextlib.contextmanager
def _unless(*codes: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if s3.code(error) not in codes:
            raise


def create(names: ResourceNames, settings: AwsSettings, found: AccountFacts) -> str:
    """Returns the security group's id."""
    _create_bucket(names)
    group = _create_group(names, settings, found)
    iam = names.client("iam")
    for kind in ROLES:
        role = {"RoleName": names.role(kind)}
        profile = {"InstanceProfileName": names.role(kind)}
        with _unless("EntityAlreadyExists"):
            iam.create_role(
                **role, Path=IAM_PATH, AssumeRolePolicyDocument=iam_policy.document(iam_policy.TRUST), Tags=names.tags
            )
        with _unless("EntityAlreadyExists"):
            iam.create_instance_profile(**profile, Path=IAM_PATH, Tags=names.tags)
        described = iam.get_instance_profile(**profile)["InstanceProfile"]
        if {iam.get_role(**role)["Role"]["Path"], described["Path"]} != {IAM_PATH}:
            raise InputError(
                f"The role {names.role(kind)} exists, and is not vmsweep's. Give the cluster another name."
            )
        iam.put_role_policy(**role, PolicyName="node", PolicyDocument=iam_policy.policy(names, kind, found, group))
        if not described["Roles"]:
            iam.add_role_to_instance_profile(**profile, **role)
    if settings.spot:
        with _unless("InvalidInput", "EntityAlreadyExists"):  # the account has it already
            iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")
    return group


def _create_bucket(names: ResourceNames) -> None:
    client, bucket = names.client("s3"), {"Bucket": names.bucket}
    place = {} if names.region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": names.region}}
    with _unless("BucketAlreadyOwnedByYou"):
        client.create_bucket(**bucket, **place)
    client.put_bucket_tagging(**bucket, Tagging={"TagSet": names.tags})
    client.put_public_access_block(**bucket, PublicAccessBlockConfiguration=dict.fromkeys(_BLOCKS, True))
    encrypted = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}
    client.put_bucket_encryption(**bucket, ServerSideEncryptionConfiguration={"Rules": [encrypted]})
    rule = {"Status": "Enabled", "Filter": {"Prefix": ""}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1}}
    client.put_bucket_lifecycle_configuration(**bucket, LifecycleConfiguration={"Rules": [rule]})


def _create_group(names: ResourceNames, settings: AwsSettings, found: AccountFacts) -> str:
    ec2 = names.client("ec2")
    existing = next(iter(account_check.groups(names)), None)
    tags = [{"ResourceType": "security-group", "Tags": names.tags}]
    made = existing or ec2.create_security_group(
        GroupName=names.group, Description="A vmsweep cluster", VpcId=found.vpc, TagSpecifications=tags
    )
    group = str(made["GroupId"])

    def ssh(network: str) -> dict[str, object]:
        source = {"Ipv6Ranges": [{"CidrIpv6": network}]} if ":" in network else {"IpRanges": [{"CidrIp": network}]}
        return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, **source}

    among = {"IpProtocol": "tcp", "FromPort": 0, "ToPort": 65535, "UserIdGroupPairs": [{"GroupId": group}]}
    for rule in [among, *map(ssh, settings.ssh_from)]:
        with _unless("InvalidPermission.Duplicate"):
            s3.patiently("InvalidGroup.NotFound")(
                ec2.authorize_security_group_ingress, GroupId=group, IpPermissions=[rule]
            )
    for old in (each for each in made.get("IpPermissions", []) if each.get("FromPort") == 22):
        networks = [each["CidrIp"] for each in old["IpRanges"]] + [each["CidrIpv6"] for each in old["Ipv6Ranges"]]
        for network in set(networks) - set(settings.ssh_from):
            ec2.revoke_security_group_ingress(GroupId=group, IpPermissions=[ssh(network)])
    return group


def remove(names: ResourceNames, note: Callable[[str], None]) -> bool:
    """Only what carries our marks. Returns whether the bucket stays, for its results."""
    ec2, iam = names.client("ec2"), names.client("iam")
    deadline, told = time.monotonic() + TERMINATE_SECONDS, set[str]()
    # Not by botocore's waiter, which gives up on an instance that is still pending. And the head may launch more.
    while live := [each["InstanceId"] for each in names.instances(*_LIVE)]:
        if time.monotonic() > deadline:
            raise InputError(f"These instances have not ended: {', '.join(live)}. Run this again.")
        if new := sorted(set(live) - told)[:500]:
            note(f"Terminating {len(new)} instance{'s' * (len(new) > 1)}")
            s3.patiently("InvalidInstanceID.NotFound")(ec2.terminate_instances, InstanceIds=new)
            told.update(new)
        else:
            time.sleep(5)
    for group in account_check.groups(names):
        if tag(group, TAG) == names.name:
            s3.patiently("DependencyViolation", seconds=300)(ec2.delete_security_group, GroupId=group["GroupId"])
    for name in map(names.role, ROLES):
        with _unless("NoSuchEntity"):
            profile = iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]
            if profile["Path"] == IAM_PATH:
                for role in profile["Roles"]:
                    iam.remove_role_from_instance_profile(InstanceProfileName=name, RoleName=role["RoleName"])
                iam.delete_instance_profile(InstanceProfileName=name)
        with _unless("NoSuchEntity"):
            if iam.get_role(RoleName=name)["Role"]["Path"] == IAM_PATH:
                for policy in iam.list_role_policies(RoleName=name)["PolicyNames"]:
                    iam.delete_role_policy(RoleName=name, PolicyName=policy)
                iam.delete_role(RoleName=name)
    return _empty_bucket(names)


def _empty_bucket(names: ResourceNames) -> bool:
    client = names.client("s3")
    with _unless("NoSuchBucket"):
        for prefix in ("setup/", "cache/", "logs/"):
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=names.bucket, Prefix=prefix):
                if keys := [{"Key": each["Key"]} for each in page.get("Contents", [])]:
                    for failed in client.delete_objects(Bucket=names.bucket, Delete={"Objects": keys}).get(
                        "Errors", []
                    ):
                        raise InputError(f"Cannot delete {failed['Key']} from {names.bucket}: {failed['Message']}")
        if client.list_objects_v2(Bucket=names.bucket, MaxKeys=1)["KeyCount"]:
            return True
        client.delete_bucket(Bucket=names.bucket)
    return False
