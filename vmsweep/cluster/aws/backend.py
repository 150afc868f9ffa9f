"""The `ClusterBackend` for an autoscaling cluster on AWS."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from vmsweep.cluster import registry
from vmsweep.cluster.aws import bring_up, head_login, iam_policy, resources
from vmsweep.cluster.aws.names import ResourceNames, tag
from vmsweep.cluster.aws.settings import AwsClusterConfig, AwsSettings
from vmsweep.cluster.backend import ClusterBackend, ExpectedNode, Note
from vmsweep.cluster.registry import ClusterConfig
from vmsweep.cluster.rpc_server import cloud_boot
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.aws import s3
from vmsweep.common.errors import InputError


class AwsBackend(ClusterBackend):
    description = "on AWS"
    option_names = frozenset({"aws", *AwsSettings.model_fields})
    has_own_bucket = True  # The head shuts down when it is idle, and its disk goes with it.
    config: AwsClusterConfig

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config.read_as(AwsClusterConfig)

    def head_node(self) -> str:
        return cloud_boot.NODE

    def up(self, options: Mapping[str, Any], dry_run: bool, note: Note) -> None:
        self.config.aws = bring_up.updated_settings(self.config, options)
        plan = bring_up.plan(self.config)
        note("\n".join(plan.lines))
        if plan.obstacle:
            raise InputError(
                f"{plan.obstacle} Nothing was created. "
                "Request more with the command above, or choose smaller instance types or another region."
            )
        if dry_run:
            note("Nothing was created.")
        else:
            bring_up.up(self.config, plan.facts, note)

    def down(self, force: bool, note: Note) -> bool:
        _remove(self.config.name, self.config.settings.region, self.config.account, note)
        return True

    def connect(self) -> AbstractContextManager[RpcClient]:
        return head_login.connect(self.config)

    def expected_nodes(self) -> list[ExpectedNode]:
        with s3.explain_errors(f"list the instances of {self.config.name}"):
            return [_expected_node(each) for each in ResourceNames.of(self.config).instances("pending", "running")]

    def results_bucket(self, requested: str | None, sweep_name: str, run: str) -> str:
        url = requested or iam_policy.results(self.config, sweep_name, run)
        iam_policy.allow_results(self.config, url)
        return url

    @classmethod
    def remove_unregistered(cls, name: str, region: str, note: Note) -> bool:
        saved = registry.find(name)
        settings = saved.read_as(AwsClusterConfig).aws if saved else None
        if settings and settings.region == region:
            return False
        _remove(name, region, expected_account=None, note=note)
        return True


def _expected_node(instance: dict[str, Any]) -> ExpectedNode:
    role, lifecycle = tag(instance, "ray-node-type"), instance.get("InstanceLifecycle")
    words = [role, instance["InstanceId"], instance["InstanceType"], lifecycle]
    return ExpectedNode(
        label=instance.get("PrivateIpAddress") or instance["InstanceId"],
        name=" ".join(word for word in words if word),
        state_if_absent="starting",
    )


def _remove(name: str, region: str, expected_account: str | None, note: Note) -> None:
    with s3.explain_errors(f"take down {name}"):
        names = ResourceNames(
            name=name, id="", region=region, account=head_login.current_account(region, expected_account)
        )
        bucket_stays = resources.remove(names, note)
        if bucket_stays:
            note(f"The results stay in {names.s3_prefix('results/').url}")
