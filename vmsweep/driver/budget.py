"""What a sweep has spent, against what it may. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inspect_ai.model import ModelCost, ModelUsage, compute_model_cost

from vmsweep.driver.scheduler import Turn


@dataclass
class _Account:
    most: float | None
    finished: float = 0
    running: float = 0
    """So far, by the episodes that are running."""
    typical: float = 0
    """By a whole episode."""


@dataclass
class Budget:
    """No episode is cut short. So that they still end near the limit, each that is running counts as an average one."""

    tokens: int | None = None
    dollars: float | None = None
    prices: Mapping[str, ModelCost] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._accounts = _Account(self.tokens), _Account(self.dollars)
        self._running = self._whole = 0

    def price(self, call: Mapping[str, Any]) -> float | None:
        """Of an `llm.call` event's fields."""
        if call["model"] not in self.prices:
            return None
        read, written = call.get("tokens_cache_read", 0), call.get("tokens_cache_write", 0)
        usage = ModelUsage(
            input_tokens=call["tokens_input"] - read - written,
            output_tokens=call["tokens_output"],
            input_tokens_cache_read=read,
            input_tokens_cache_write=written,
        )
        return compute_model_cost(self.prices[call["model"]], usage)

    def add_running(self, episodes: int, tokens: int, dollars: float) -> None:
        self._running += episodes
        for account, amount in zip(self._accounts, (tokens, dollars), strict=True):
            account.running += amount

    def add_finished(self, tokens: int, dollars: float, whole: bool) -> None:
        """`whole`: the attempt was an episode that ran to its end."""
        self._whole += whole
        for account, amount in zip(self._accounts, (tokens, dollars), strict=True):
            account.finished += amount
            if whole:
                account.typical += (amount - account.typical) / self._whole

    @property
    def spent(self) -> tuple[int, float]:
        # Rounding can leave `running` below zero, and then no episode could start, yet the sweep would not stop.
        tokens, dollars = (account.finished + max(0, account.running) for account in self._accounts)
        return int(tokens), dollars

    @property
    def exhausted(self) -> str | None:
        tokens, dollars = self.spent
        if self.tokens is not None and tokens >= self.tokens:
            return f"The budget of {self.tokens:,} tokens is spent. Raise --token-budget to go on."
        if self.dollars is not None and dollars >= self.dollars:
            return f"The budget of ${self.dollars:,g} is spent. Raise --cost-budget to go on."
        return None

    def turn(self) -> Turn:
        """Of one more episode."""
        if self.exhausted:
            return "never"
        for account in self._accounts:
            if account.most is not None and account.finished + account.typical * self._running >= account.most:
                return "later"
        return "now"
