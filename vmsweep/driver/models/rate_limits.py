"""Decide how many calls each model may have at once, over the whole cluster. Pure."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

PermitId = tuple[int, int]
"""A worker, and its number for the request."""


@dataclass
class ModelCall:
    model: str
    job: int | None
    most: int | None
    """The caller's own `max_connections`. The calls to a model that give the same number share that many."""
    order: int
    cuts: int | None = None
    """How often the model's limit had been cut when the call got its permit. None once it was told to slow down."""


@dataclass
class _Service:
    limit: float
    cuts: int = 0
    waiting: dict[int | None, dict[PermitId, ModelCall]] = field(default_factory=lambda: defaultdict(dict))
    """The calls that have no permit yet, oldest first, by their callers' own limits."""
    held: set[PermitId] = field(default_factory=set)
    held_by_caller: Counter[int | None] = field(default_factory=Counter)


class RateLimits:
    """A request to slow down halves a model's limit, and each round of calls without one adds one to the limit."""

    def __init__(self, most: int | None) -> None:
        """`most` is the sweep's own limit for each model."""
        self._most = most or math.inf
        self._services: dict[str, _Service] = defaultdict(lambda: _Service(self._most))
        self._order = itertools.count()
        self.calls: dict[PermitId, ModelCall] = {}
        """Every call that has a permit or waits for one."""

    def ask(self, permit: PermitId, model: str, most: int | None, job: int | None = None) -> None:
        self.calls[permit] = self._services[model].waiting[most][permit] = ModelCall(
            model, job, most, next(self._order)
        )

    def load(self, model: str, most: int | None) -> tuple[float, int]:
        """Return how many calls a caller with this limit of its own may have at once, and how many of them wait."""
        service = self._services[model]
        limit = min(service.limit, most or math.inf)
        return limit if math.isinf(limit) else int(limit), len(service.waiting[most])

    def grants(self, may_call: Callable[[int | None], bool] = lambda job: True) -> Iterator[PermitId]:
        """Give a permit to each waiting call that has room, oldest first, unless `may_call` holds back its job."""
        for service in self._services.values():
            while len(service.held) + 1 <= service.limit:
                permit = self._next(service, may_call)
                if permit is None:
                    break
                call = service.waiting[self.calls[permit].most].pop(permit)
                call.cuts = service.cuts
                service.held.add(permit)
                service.held_by_caller[call.most] += 1
                yield permit

    def _next(self, service: _Service, may_call: Callable[[int | None], bool]) -> PermitId | None:
        firsts: list[PermitId] = []
        for most, waiting in service.waiting.items():
            if most is None or service.held_by_caller[most] < most:
                firsts += itertools.islice((permit for permit, call in waiting.items() if may_call(call.job)), 1)
        return min(firsts, key=lambda permit: self.calls[permit].order, default=None)

    def slow_down(self, permit: PermitId) -> int | None:
        """Return the model's new limit, if this cuts it. A call that began before the last cut says nothing new."""
        call = self.calls[permit]
        service = self._services[call.model]
        is_news, call.cuts = call.cuts == service.cuts, None
        if not is_news:
            return None
        service.cuts += 1
        service.limit = max(1, min(service.limit, len(service.held)) // 2)
        return int(service.limit)

    def release(self, permit: PermitId) -> None:
        call = self.calls.pop(permit, None)
        if call is None:
            return
        service = self._services[call.model]
        if permit not in service.held:
            del service.waiting[call.most][permit]
            return
        if call.cuts is not None and len(service.held) + 1 > service.limit:
            service.limit = min(self._most, service.limit + 1 / service.limit)
        service.held.remove(permit)
        service.held_by_caller[call.most] -= 1

    def waiting(self) -> list[PermitId]:
        """List the calls that have no permit yet."""
        return [permit for each in self._services.values() for queue in each.waiting.values() for permit in queue]
