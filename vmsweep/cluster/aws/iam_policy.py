"""The IAM policies that say what a cluster's nodes may do in the account."""

import json
import re
from typing import Any

from vmsweep.cluster.aws.names import IAM_PATH, TAG, ResourceNames
from vmsweep.cluster.aws.preflight.account_check import AccountFacts
from vmsweep.cluster.aws.settings import AwsClusterConfig
from vmsweep.common.aws import s3

MAX_RESULT_PREFIXES = 20
"""The head may write to this many prefixes outside its own bucket, since a role's policies are limited in size."""
_WRITE = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
TRUST = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}


def document(*statements: dict[str, Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements}, separators=(",", ":"))


def _allow(actions: list[str], resources: list[str], **conditions: dict[str, Any]) -> dict[str, Any]:
    statement: dict[str, Any] = {"Effect": "Allow", "Action": actions, "Resource": resources}
    if conditions:
        statement["Condition"] = conditions
    return statement


def policy(names: ResourceNames, role: str, facts: AccountFacts, group_id: str) -> str:
    """Return the policy for the role "head" or "worker". Only the head may launch and terminate instances."""

    def objects(*prefixes: str) -> list[str]:
        return [names.arn("s3", f"{names.bucket}/{prefix}") for prefix in prefixes]

    def ec2(*resources: str) -> list[str]:
        return [names.arn("ec2", each) for each in resources]

    # Without the right to list, S3 answers "denied" for an object that is only missing.
    common = [_allow(["s3:ListBucket"], [names.arn("s3", names.bucket)]), _allow(["s3:GetObject"], objects("setup/*"))]
    if role == "worker":
        return document(*common, _allow(_WRITE, objects("cache/*")), _allow(["s3:PutObject"], objects("logs/worker")))
    tagged_as_ours = {f"aws:RequestTag/{TAG}": names.name}
    subnets = sorted({f"subnet/{subnet}" for each in facts.workers for subnet in each.subnets})
    launch_resources = ec2(*subnets, f"security-group/{group_id}", "network-interface/*", "spot-instances-request/*")
    instance = {"ec2:InstanceType": [each.name for each in facts.workers], "ec2:MetadataHttpTokens": "required"}
    return document(
        *common,
        _allow(_WRITE, objects("results/*")),
        _allow(["s3:PutObject"], objects("setup/head.json", "logs/head")),
        _allow(["ec2:DescribeInstances"], ["*"], StringEquals={"aws:RequestedRegion": names.region}),
        _allow(["ec2:RunInstances"], ec2("instance/*"), StringEquals=tagged_as_ours | instance),
        _allow(["ec2:RunInstances"], ec2("volume/*"), StringEquals=tagged_as_ours, Bool={"ec2:Encrypted": "true"}),
        _allow(["ec2:RunInstances"], [*launch_resources, f"arn:aws:ec2:{names.region}::image/{facts.image}"]),
        _allow(["ec2:CreateTags"], ec2("*/*"), StringEquals={"ec2:CreateAction": "RunInstances"}),
        _allow(["ec2:TerminateInstances"], ec2("instance/*"), StringEquals={f"ec2:ResourceTag/{TAG}": names.name}),
        _allow(
            ["iam:PassRole"],
            [names.arn("iam", f"role{IAM_PATH}{names.role('worker')}")],
            StringEquals={"iam:PassedToService": "ec2.amazonaws.com"},
        ),
    )


def results(cluster: AwsClusterConfig, sweep_name: str, run: str) -> str:
    """Return a new URL for a run's results, in the cluster's own bucket."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", sweep_name)[:60].strip("-") or "sweep"
    return ResourceNames.of(cluster).s3_prefix(f"results/{slug}-{run}").url


def allow_results(cluster: AwsClusterConfig, url: str) -> None:
    """Let the head write below a URL. If it may write to too many prefixes, it loses the oldest."""
    names = ResourceNames.of(cluster)
    if url.startswith(names.s3_prefix("results/").url):
        return
    iam = names.client("iam")
    role_policy = {"RoleName": names.role("head"), "PolicyName": "results"}
    with s3.explain_errors(f"let the head of {cluster.name} write to {url}"):
        try:
            before = iam.get_role_policy(**role_policy)["PolicyDocument"]["Statement"][0]["Resource"]
        except iam.exceptions.NoSuchEntityException:
            before = []
        new = names.arn("s3", f"{url.removeprefix('s3://')}/*")
        others = [each for each in before if each != new]
        prefixes = [*others, new][-MAX_RESULT_PREFIXES:]
        buckets = sorted({each.partition("/")[0] for each in prefixes})
        iam.put_role_policy(
            **role_policy, PolicyDocument=document(_allow(_WRITE, prefixes), _allow(["s3:ListBucket"], buckets))
        )
