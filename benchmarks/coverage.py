"""How often the report's 95% intervals hold the true value, by simulation. Usage: python -m benchmarks.coverage"""

import itertools
import random
import statistics
from typing import NamedTuple

from vmsweep.driver.results.statistics import difference, rate

TRIALS = 2000
KEPT = 0.7  # of each problem's chance, in the second cell


class Coverage(NamedTuple):
    rates: float
    differences: float
    unclustered: float
    """Of a rate's interval that takes every episode for a problem of its own."""


def simulate(chance: random.Random, trials: int, problems: int, epochs: int, mean: float, alike: float) -> Coverage:
    """Each problem draws its own chance from a beta distribution. `alike`: the correlation between its epochs."""
    weight, held = 1 / alike - 1, []
    for _ in range(trials):
        own = [chance.betavariate(mean * weight, (1 - mean) * weight) for _ in range(problems)]
        first, second = ([[chance.random() < p * part for _ in range(epochs)] for p in own] for part in (1, KEPT))
        means = [{str(n): sum(each) / epochs for n, each in enumerate(cell)} for cell in (first, second)]
        found = rate(list(means[0].values())), difference(*means), rate(list(itertools.chain(*first)))
        truths = mean, mean * (KEPT - 1), mean
        held.append([bool(each and each.low <= true <= each.high) for each, true in zip(found, truths, strict=True)])
    return Coverage(*map(statistics.fmean, zip(*held, strict=True)))


def main() -> None:
    cases = list(itertools.product([1, 3, 10], [0.01, 0.1, 0.5, 0.95], [0.05, 0.5, 0.95]))
    print(f"The median and the least of {len(cases)} cases, of {TRIALS} trials each")
    for problems in (3, 10, 30, 103, 349):
        found = zip(*(simulate(random.Random(0), TRIALS, problems, *case) for case in cases), strict=True)
        told = (
            f"{name} {statistics.median(each):.1%}, {min(each):.1%}"
            for name, each in zip(Coverage._fields, found, strict=True)
        )
        print(f"{problems} problems: {'; '.join(told)}")


if __name__ == "__main__":
    main()
