"""Tune Python's collector of garbage for a process of vmsweep's own."""

import gc


def collect_less_often() -> None:
    """Collect seldom, since importing Inspect or reading a large sweep makes many objects that are not garbage."""
    gc.set_threshold(100_000)
