"""Ray's launcher for AWS, over several instance types, and for nodes that set themselves up."""

import itertools
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore.exceptions import BotoCoreError
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from vmsweep.cluster.aws.on_node import launch_refusals
from vmsweep.cluster.ray_runtime import ray_private

SET_UP = timedelta(minutes=25)  # bare metal alone can take ten to boot


class Provider(ray_private.aws_node_provider()):  # type: ignore[misc]
    _launches = itertools.count()

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._announcer = launch_refusals.Announcer(cluster_name.removeprefix("vmsweep-"))

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> dict[str, Any]:
        """Ray's autoscaler would keep asking for one type that has run out. Spot nodes are also spread over them."""
        shared = dict(node_config)
        choices, created = shared.pop("Choices"), dict[str, Any]()
        first = next(self._launches) % len(choices) if "InstanceMarketOptions" in shared else 0
        failure: Exception | None = None
        reasons = []
        for choice in choices[first:] + choices[:first]:
            try:
                created |= super().create_node(shared | choice, tags, count - len(created))
            except NodeLaunchException as error:
                failure = error
                reasons.append(launch_refusals.LaunchRefusal(choice["InstanceType"], error.category, error.description))
            except BotoCoreError as error:
                failure = error
                reasons.append(launch_refusals.LaunchRefusal(choice["InstanceType"], type(error).__name__, str(error)))
                break  # with no answer, the instances may have been launched all the same
            if len(created) == count:
                break
        if tags.get(ray_tags.TAG_RAY_NODE_KIND) == ray_tags.NODE_KIND_WORKER:
            if len(created) == count:
                self._announcer.launched()
            elif reasons:
                self._announcer.refused(reasons)
        if failure and not created:
            raise failure
        return created

    def node_tags(self, node_id: str) -> dict[str, str]:
        """Ray ends a silent node only if it is marked as set up, which its own updaters would have done."""
        tags: dict[str, str] = super().node_tags(node_id)
        if (node := self.cached_nodes.get(node_id)) and node.launch_time < datetime.now(UTC) - SET_UP:
            tags[ray_tags.TAG_RAY_NODE_STATUS] = ray_tags.STATUS_UP_TO_DATE
        return tags
