"""Use the Ray cluster that the user's own program has already connected to."""

import contextlib
import sys
from collections.abc import Iterator

from vmsweep.records.ray_cluster import RayCluster


def exists() -> bool:
    """Tell whether this process is connected to Ray, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def ray() -> Iterator[RayCluster]:
    """Yield the cluster as it is. The connection is the user's, so it stays open afterwards."""
    yield RayCluster({}, grows=True)
