"""The names of a cluster's AWS resources, and the boto3 clients that reach them."""

import functools
from dataclasses import dataclass
from typing import Any

from vmsweep.cluster.aws.settings import AwsClusterConfig
from vmsweep.common.aws import aws_login
from vmsweep.common.aws.s3 import S3Prefix

TAG = "vmsweep-cluster"
ID_TAG = "vmsweep-id"
IAM_PATH = "/vmsweep/"
ROLES = ("head", "worker")
USER = "vmsweep"
PORTS = [26379, 26380, 26381]
"""Ray, its dashboard and its client server listen on these ports of the head."""


@dataclass(frozen=True)
class ResourceNames:
    """The four facts from which the name of each of a cluster's resources is derived."""

    name: str
    id: str
    region: str
    account: str

    @staticmethod
    def of(cluster: AwsClusterConfig) -> "ResourceNames":
        assert cluster.account
        return ResourceNames(name=cluster.name, id=cluster.id, region=cluster.settings.region, account=cluster.account)

    @property
    def security_group(self) -> str:
        """Return the security group's name, which Ray also uses as the cluster's name."""
        return f"vmsweep-{self.name}"

    @property
    def bucket(self) -> str:
        return f"vmsweep-{self.account}-{self.region}-{self.name}"

    @property
    def tags(self) -> list[dict[str, str]]:
        return [{"Key": TAG, "Value": self.name}, {"Key": ID_TAG, "Value": self.id}]

    def role(self, kind: str) -> str:
        """Return the name of the IAM role for "head" or "worker". Its instance profile has the same name."""
        return f"vmsweep-{self.name}-{self.region}-{kind}"

    def s3_prefix(self, prefix: str) -> S3Prefix:
        return S3Prefix(f"s3://{self.bucket}/{prefix}", self.region)

    def arn(self, service: str, resource: str) -> str:
        region = "" if service in ("s3", "iam") else self.region
        account = "" if service == "s3" else self.account
        return f"arn:aws:{service}:{region}:{account}:{resource}"

    def client(self, service: str) -> Any:
        return client(service, self.region)

    def instances(self, *states: str) -> list[dict[str, Any]]:
        """List the instances that are tagged with the cluster's name and are in one of these states."""
        filters = [
            {"Name": f"tag:{TAG}", "Values": [self.name]},
            {"Name": "instance-state-name", "Values": list(states)},
        ]
        pages = self.client("ec2").get_paginator("describe_instances").paginate(Filters=filters)
        return list(pages.search("Reservations[].Instances[]"))


def tag(resource: dict[str, Any], key: str) -> str | None:
    """Return the value of one of a resource's tags, or None if it lacks the tag."""
    return next((each["Value"] for each in resource.get("Tags", []) if each["Key"] == key), None)


@functools.cache
def session() -> Any:
    return aws_login.session()


@functools.cache
def client(service: str, region: str) -> Any:
    from botocore.config import Config

    return session().client(service, region, config=Config(retries={"mode": "standard"}, connect_timeout=10))
