"""What a cluster's nodes may do in the account."""

import json
import re
from typing import Any

from vmsweep.cluster.aws.names import IAM_PATH, TAG, ResourceNames
from vmsweep.cluster.aws.preflight.account_check import AccountFacts
from vmsweep.cluster.aws.settings import AwsClusterConfig
from vmsweep.common.aws import s3

MAX_PLACES = 20  # outside its own bucket, at which the head may keep results. A role's policies are limited in size.
_WRITE = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
TRUST = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}


def document(*statements: dict[str, Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements}, separators=(",", ":"))


def _allow(actions: list[str], resources: list[str], **conditions: dict[str, Any]) -> dict[str, Any]:
    return {"Effect": "Allow", "Action": actions, "Resource": resources} | (
        {"Condition": conditions} if conditions else {}
    )


def policy(names: ResourceNames, kind: str, found: AccountFacts, group: str) -> str:
    def objects(*prefixes: str) -> list[str]:
        return [names.arn("s3", f"{names.bucket}/{prefix}") for prefix in prefixes]

    def ec2(*resources: str) -> list[str]:
        return [names.arn("ec2", each) for each in resources]

    # Without leave to list, S3 answers "denied" for an object that is only missing.
    common = [_allow(["s3:ListBucket"], [names.arn("s3", names.bucket)]), _allow(["s3:GetObject"], objects("setup/*"))]
    if kind == "worker":
        return document(*common, _allow(_WRITE, objects("cache/*")), _allow(["s3:PutObject"], objects("logs/worker")))
    ours = {f"aws:RequestTag/{TAG}": names.name}
    subnets = sorted({f"subnet/{subnet}" for each in found.workers for subnet in each.subnets})
    parts = ec2(*subnets, f"security-group/{group}", "network-interface/*", "spot-instances-request/*")
    instance = {"ec2:InstanceType": [each.name for each in found.workers], "ec2:MetadataHttpTokens": "required"}
    return document(
        *common,
        _allow(_WRITE, objects("results/*")),
        _allow(["s3:PutObject"], objects("setup/head.json", "logs/head")),
        _allow(["ec2:DescribeInstances"], ["*"], StringEquals={"aws:RequestedRegion": names.region}),
        _allow(["ec2:RunInstances"], ec2("instance/*"), StringEquals=ours | instance),
        _allow(["ec2:RunInstances"], ec2("volume/*"), StringEquals=ours, Bool={"ec2:Encrypted": "true"}),
        _allow(["ec2:RunInstances"], [*parts, f"arn:aws:ec2:{names.region}::image/{found.image}"]),
        _allow(["ec2:CreateTags"], ec2("*/*"), StringEquals={"ec2:CreateAction": "RunInstances"}),
        _allow(["ec2:TerminateInstances"], ec2("instance/*"), StringEquals={f"ec2:ResourceTag/{TAG}": names.name}),
        _allow(
            ["iam:PassRole"],
            [names.arn("iam", f"role{IAM_PATH}{names.role('worker')}")],
            StringEquals={"iam:PassedToService": "ec2.amazonaws.com"},
        ),
    )


def results(cluster: AwsClusterConfig, name: str, run: str) -> str:
    """A new place in the cluster's own bucket."""
    return (
        ResourceNames.of(cluster)
        .place(f"results/{re.sub(r'[^A-Za-z0-9]+', '-', name)[:60].strip('-') or 'sweep'}-{run}")
        .url
    )


def allow_results(cluster: AwsClusterConfig, url: str) -> None:
    names = ResourceNames.of(cluster)
    if url.startswith(names.place("results/").url):
        return
    iam, which = names.client("iam"), {"RoleName": names.role("head"), "PolicyName": "results"}
    with s3.explained(f"let the head of {cluster.name} write to {url}"):
        try:
            before = iam.get_role_policy(**which)["PolicyDocument"]["Statement"][0]["Resource"]
        except iam.exceptions.NoSuchEntityException:
            before = []
        new = names.arn("s3", f"{url.removeprefix('s3://')}/*")
        places = [*(each for each in before if each != new), new][-MAX_PLACES:]
        buckets = sorted({each.partition("/")[0] for each in places})
        iam.put_role_policy(
            **which, PolicyDocument=document(_allow(_WRITE, places), _allow(["s3:ListBucket"], buckets))
        )
