"""The only module that imports private names of Ray.

Ray's version is pinned, and the sweeps' tests check the effects.
"""

from typing import Any

from ray._private import ray_constants, worker


def stay_on_loopback() -> None:
    """Keep Ray on loopback. Ray reads its variable for that on import, which may be before we could set it."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def aws_node_provider() -> Any:
    """Return the class behind `ray up` on AWS. It is imported only here, since it loads boto3."""
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    return AWSNodeProvider


def keep_quiet() -> None:
    """Stop Ray from printing a paragraph on the driver's output whenever a worker dies. vmsweep reports that itself."""
    worker.print_to_stdstream = lambda data, ignore_prefix: None
