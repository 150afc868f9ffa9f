"""Rates and paired differences, with 95% intervals. Pure.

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
    value: float
    low: float
    high: float
    problems: int


def rate(means: Sequence[float]) -> Estimate | None:
    return _estimate(means, 0, Z * Z / 2)


def difference(first: Mapping[str, float], second: Mapping[str, float]) -> Estimate | None:
    """The second's rate less the first's, on the problems that both have."""
    return _estimate([second[problem] - first[problem] for problem in first if problem in second], -1, 1)


def _estimate(values: Sequence[float], least: int, added: float) -> Estimate | None:
    """`added` observations at `least`, and as many at 1."""
    if not values:
        return None
    count, mean = len(values) + 2 * added, fmean(values)
    centre = (math.fsum(values) + added * (least + 1)) / count
    squares = math.fsum((value - centre) ** 2 for value in values) + added * ((least - centre) ** 2 + (1 - centre) ** 2)
    half = Z * math.sqrt(squares) / count
    return Estimate(mean, max(least, min(mean, centre - half)), min(1, max(mean, centre + half)), len(values))
