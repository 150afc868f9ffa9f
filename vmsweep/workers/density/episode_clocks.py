"""Keep the time for which a VM is held from counting against its episode's limits."""

import contextlib
import time
from collections.abc import Iterator

from vmsweep.inspect_api import inspect_private
from vmsweep.workers.density.seat import TENANT

FOR_EVER_SECONDS = 30 * 86_400  # A limit is stopped by giving it this much more time for a while.


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """Stop the current sample's limits on time and on working time while the block runs."""
    time_limits = [limit for limit in inspect_private.running_clocks()[0] if limit.limit]
    began = time.monotonic()
    for limit in time_limits:
        inspect_private.advance_clock(limit, -FOR_EVER_SECONDS)
    try:
        with inspect_private.sample_wait():
            yield
    finally:
        seconds = time.monotonic() - began
        for limit in time_limits:
            inspect_private.advance_clock(limit, FOR_EVER_SECONDS - seconds)
        if tenant := TENANT.get():
            tenant.credited_seconds += seconds


def now() -> float:
    """Read a monotonic clock that leaves out the time which `stopped` has given back to the current job."""
    tenant = TENANT.get()
    return time.monotonic() - (tenant.credited_seconds if tenant else 0)
