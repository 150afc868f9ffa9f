"""Estimate rates and paired differences, with 95% intervals.

A problem is one observation, the mean of its epochs. Made-up observations at each end of the scale are added before the
usual normal interval is taken, so that it has width where all agree. With one epoch these are the intervals of Agresti
and Coull, and of Bonett and Price.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A value with the ends of its 95% interval, and the number of problems that it rests on."""

    value: float
    low: float
    high: float
    problems: int


def rate(means: Sequence[float]) -> Estimate | None:
    """Estimate a rate from each problem's mean. Return None if there are no problems."""
    return _estimate(means, least=0, added=Z * Z / 2)


def difference(first: Mapping[str, float], second: Mapping[str, float]) -> Estimate | None:
    """Estimate the second rate minus the first, on the problems that both have."""
    return _estimate([second[problem] - first[problem] for problem in first if problem in second], least=-1, added=1)


def _estimate(values: Sequence[float], least: int, added: float) -> Estimate | None:
    """Estimate the mean of values between `least` and 1, with `added` made-up observations at each of those ends."""
    if not values:
        return None
    count = len(values) + 2 * added
    mean = fmean(values)
    centre = (math.fsum(values) + added * (least + 1)) / count
    squares = math.fsum((value - centre) ** 2 for value in values) + added * ((least - centre) ** 2 + (1 - centre) ** 2)
    half_width = Z * math.sqrt(squares) / count
    return Estimate(
        value=mean,
        low=max(least, min(mean, centre - half_width)),
        high=min(1, max(mean, centre + half_width)),
        problems=len(values),
    )
