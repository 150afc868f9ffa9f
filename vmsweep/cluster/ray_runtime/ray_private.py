"""Every private name of Ray that vmsweep uses. Ray's version is pinned, and the sweeps' tests check the effects."""

from typing import Any

from ray._private import ray_constants, worker


def stay_on_loopback() -> None:
    """Ray reads its switch for this once, on import, which may have been before we could set it."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def aws_node_provider() -> Any:
    """The class behind `ray up` on AWS. Late, since it loads boto3."""
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    return AWSNodeProvider


def keep_quiet() -> None:
    """Ray prints a paragraph, in colour, on the driver's standard output whenever a worker dies. We report that."""
    worker.print_to_stdstream = lambda data, ignore_prefix: None
