"""Tell a node that keeps failing from samples that do. Pure."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

STRIKES = 3


class NodeHealth:
    """A node gets a strike when a job that failed on it succeeds on another. Any success of its own clears them."""

    def __init__(self) -> None:
        self._unexplained: dict[str, set[Hashable]] = defaultdict(set)
        self._strikes: Counter[str] = Counter()

    def failed(self, node: str, job: Hashable) -> None:
        self._unexplained[node].add(job)

    def strike(self, node: str) -> bool:
        """For a failure that can only be the node's. Is it now out?"""
        self._strikes[node] += 1
        return self._strikes[node] == STRIKES

    def succeeded(self, node: str, job: Hashable, failed_on: Iterable[str]) -> list[str]:
        """The nodes that are now out."""
        self._unexplained.pop(node, None)
        self._strikes.pop(node, None)
        return [other for other in set(failed_on) if job in self._unexplained.get(other, ()) and self.strike(other)]
