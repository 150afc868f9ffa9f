"""What a cluster's resources are called, and the clients that reach them."""

import functools
from dataclasses import dataclass
from typing import Any

from vmsweep.cluster.aws.settings import AwsClusterConfig
from vmsweep.common.aws import aws_login
from vmsweep.common.aws.s3 import Prefix

TAG = "vmsweep-cluster"
ID_TAG = "vmsweep-id"
IAM_PATH = "/vmsweep/"
ROLES = ("head", "worker")
USER = "vmsweep"
PORTS = [26379, 26380, 26381]


@dataclass(frozen=True)
class ResourceNames:
    name: str
    id: str
    region: str
    account: str

    @staticmethod
    def of(cluster: AwsClusterConfig) -> "ResourceNames":
        assert cluster.aws and cluster.account
        return ResourceNames(cluster.name, cluster.id, cluster.aws.region, cluster.account)

    @property
    def group(self) -> str:
        """Of the security group, and of the cluster to Ray."""
        return f"vmsweep-{self.name}"

    @property
    def bucket(self) -> str:
        return f"vmsweep-{self.account}-{self.region}-{self.name}"

    @property
    def tags(self) -> list[dict[str, str]]:
        return [{"Key": TAG, "Value": self.name}, {"Key": ID_TAG, "Value": self.id}]

    def role(self, kind: str) -> str:
        """And of its instance profile."""
        return f"vmsweep-{self.name}-{self.region}-{kind}"

    def place(self, prefix: str) -> Prefix:
        return Prefix(f"s3://{self.bucket}/{prefix}", self.region)

    def arn(self, service: str, resource: str) -> str:
        where = {"s3": ":", "iam": f":{self.account}"}.get(service, f"{self.region}:{self.account}")
        return f"arn:aws:{service}:{where}:{resource}"

    def client(self, service: str) -> Any:
        return client(service, self.region)

    def instances(self, *states: str) -> list[dict[str, Any]]:
        filters = [
            {"Name": f"tag:{TAG}", "Values": [self.name]},
            {"Name": "instance-state-name", "Values": list(states)},
        ]
        pages = self.client("ec2").get_paginator("describe_instances").paginate(Filters=filters)
        return [each for page in pages for group in page["Reservations"] for each in group["Instances"]]


def tag(resource: dict[str, Any], key: str) -> str | None:
    return next((each["Value"] for each in resource.get("Tags", []) if each["Key"] == key), None)


@functools.cache
def session() -> Any:
    return aws_login.session()


@functools.cache
def client(service: str, region: str) -> Any:
    from botocore.config import Config

    return session().client(service, region, config=Config(retries={"mode": "standard"}, connect_timeout=10))
