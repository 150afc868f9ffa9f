"""What is saved about a cluster on AWS."""

from pydantic import BaseModel

from vmsweep.cluster.registry import ClusterConfig


class AwsSettings(BaseModel):
    """The settings that the user chooses. Each field is an option of `vmsweep cluster up`."""

    region: str
    ssh_from: list[str]
    max_nodes: int = 10
    spot: bool = False
    instance_types: list[str] = ["m8i.4xlarge", "c8i.8xlarge", "r8i.4xlarge"]
    head_type: str = "m7i.xlarge"
    disk_gib: int = 300
    idle_minutes: float = 60
    subnets: list[str] = []
    ami: str | None = None


class AwsClusterConfig(ClusterConfig):
    """The saved file of a cluster on AWS. Its fields are None only until the first `up` has filled them in."""

    aws: AwsSettings | None = None
    account: str | None = None
    ssh_key: str | None = None
    """This private key logs in to the head."""

    @property
    def settings(self) -> AwsSettings:
        assert self.aws
        return self.aws
