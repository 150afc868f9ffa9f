"""Extend Ray's node provider for AWS to several instance types, and to nodes that set themselves up."""

import itertools
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore.exceptions import BotoCoreError
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from vmsweep.cluster.aws.on_node import launch_refusals
from vmsweep.cluster.ray_runtime import ray_private

SETUP_TIME = timedelta(minutes=25)  # A bare-metal instance can take ten minutes just to boot.


class Provider(ray_private.aws_node_provider()):  # type: ignore[misc]
    _launches = itertools.count()

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._announcer = launch_refusals.RefusalAnnouncer(cluster_name.removeprefix("vmsweep-"))

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> dict[str, Any]:
        """Launch nodes, trying each instance type in turn until there are enough.

        Ray's autoscaler alone would keep asking for one type that has run out. Each launch of spot nodes begins with
        the next type, which spreads them over the types.
        """
        shared = dict(node_config)
        choices = shared.pop("Choices")
        created: dict[str, Any] = {}
        is_spot = "InstanceMarketOptions" in shared
        first = next(self._launches) % len(choices) if is_spot else 0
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
                break  # AWS did not answer, so the instances may have been launched all the same.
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
        """Return a node's tags, and mark the node as set up once it has had the time for that.

        Ray terminates a silent node only if it has that mark, which Ray's own node updaters would have set.
        """
        tags: dict[str, str] = super().node_tags(node_id)
        if (node := self.cached_nodes.get(node_id)) and node.launch_time < datetime.now(UTC) - SETUP_TIME:
            tags[ray_tags.TAG_RAY_NODE_STATUS] = ray_tags.STATUS_UP_TO_DATE
        return tags
