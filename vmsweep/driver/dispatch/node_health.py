"""Tell a node that keeps failing apart from samples that would fail anywhere. This module has no side effects."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

MAX_STRIKES = 3  # A node is dropped at this many strikes.


class NodeHealth:
    """A node gets a strike when a job that failed on it succeeds on another. Any success of its own clears them."""

    def __init__(self) -> None:
        self._unexplained: dict[str, set[Hashable]] = defaultdict(set)
        self._strikes: Counter[str] = Counter()

    def failed(self, node: str, job: Hashable) -> None:
        self._unexplained[node].add(job)

    def strike(self, node: str) -> bool:
        """Count a failure that can only be the node's fault. Return whether it has just reached `MAX_STRIKES`."""
        self._strikes[node] += 1
        return self._strikes[node] == MAX_STRIKES

    def succeeded(self, node: str, job: Hashable, failed_on: Iterable[str]) -> list[str]:
        """Give a strike to each node on which the job had failed, and return the nodes that are to be dropped."""
        self._unexplained.pop(node, None)
        self._strikes.pop(node, None)
        to_drop = []
        for other in set(failed_on):
            if job in self._unexplained.get(other, ()) and self.strike(other):
                to_drop.append(other)
        return to_drop
