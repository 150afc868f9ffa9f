"""The actor that holds a node for a sweep.

It takes the node's one unit of a Ray resource, so an anchor that is still waiting asks the autoscaler for a node, and
dies with its driver. It runs no task's code, so its silence means that the node is frozen.
"""

import ray


class Anchor:
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()
