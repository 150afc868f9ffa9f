"""Every private name of Ray that vmsweep uses. Ray's version is pinned, and tests/cluster checks the effects."""

from ray._private import ray_constants


def stay_on_loopback() -> None:
    """Ray reads its switch for this once, on import, which may have been before we could set it."""
    ray_constants.ENABLE_RAY_CLUSTER = False
