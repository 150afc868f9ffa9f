"""A Ray cluster that the user's own program has connected to."""

import contextlib
import sys
from collections.abc import Iterator

from vmsweep.records.nodes import RayCluster


def exists() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def ray() -> Iterator[RayCluster]:
    yield RayCluster({}, grows=True)
