"""Keep an episode's time limits where they stood in its recording, however long its replay takes."""

import contextlib
from collections.abc import Iterator

from inspect_ai.util import Limit

from vmsweep.inspect_api import inspect_private
from vmsweep.workers.density import episode_clocks


class EpisodeClocks:
    """These clocks start at the episode's first request. Use them only in the context of one of its model calls."""

    def __init__(self) -> None:
        self._wall_zero = episode_clocks.now()
        self._working_zero = inspect_private.sample_working_time()
        self._relaxed: list[Limit] = []

    @property
    def worked(self) -> float:
        """Return the episode's working time. It leaves out the waits for a model's service, which are our failure."""
        return inspect_private.sample_working_time() - self._working_zero

    def set(self, seconds: float) -> None:
        """Make every running limit count the episode as having run for this long."""
        wall_shift = seconds - (episode_clocks.now() - self._wall_zero)
        working_shift = seconds - self.worked
        self._wall_zero -= wall_shift
        self._working_zero -= working_shift
        time_limits, working_limits = inspect_private.running_clocks()
        for limit in time_limits:
            inspect_private.advance_clock(limit, wall_shift)
        for limit in working_limits:
            inspect_private.advance_clock(limit, working_shift)

    def relax(self) -> None:
        """Double each running limit until `tighten`. The recording shows that the next step did end in time."""
        for limit in _running_limits():
            if limit not in self._relaxed:
                self._relaxed.append(limit)
                inspect_private.advance_clock(limit, -(limit.limit or 0))

    def tighten(self) -> None:
        while self._relaxed:
            limit = self._relaxed.pop()
            inspect_private.advance_clock(limit, limit.limit or 0)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Keep the time that the block takes from counting, however long that is."""
        before, limits = self.worked, _running_limits()
        for limit in limits:
            inspect_private.advance_clock(limit, -episode_clocks.FOR_EVER_SECONDS)
        try:
            yield
        finally:
            self.set(before)
            for limit in limits:
                inspect_private.advance_clock(limit, episode_clocks.FOR_EVER_SECONDS)


def _running_limits() -> list[Limit]:
    time_limits, working_limits = inspect_private.running_clocks()
    return [limit for limit in [*time_limits, *working_limits] if limit.limit]
