"""Tune Python's collector of garbage for a process of vmsweep's own."""

import gc


def collect_less_often() -> None:
    """Save the quarter of the time that importing Inspect, or reading a large sweep, spends in needless collections."""
    gc.set_threshold(100_000)
