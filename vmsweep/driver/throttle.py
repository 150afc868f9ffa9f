"""How many calls each model may have at once, over the whole cluster. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

Permit = tuple[int, int]
"""A worker, and its number for the request."""


@dataclass
class _Service:
    most: float
    limit: float
    cuts: int = 0
    waiting: dict[Permit, int | None] = field(default_factory=dict)
    """With the job that asks."""
    held: dict[Permit, int | None] = field(default_factory=dict)
    """With the number of cuts when it was granted, or None once it has met a 429."""


class Throttle:
    """A 429 halves a model's limit, and each round of calls without one adds one to it."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._services: dict[str, _Service] = {}
        self._models: dict[Permit, str] = {}

    def ask(self, permit: Permit, model: str, most: int | None, job: int | None = None) -> None:
        """The sweep's own limit comes before the call's."""
        cap = self._most or most or math.inf
        service = self._services.setdefault(model, _Service(cap, cap))
        service.most, service.limit = min(service.most, cap), min(service.limit, cap)
        service.waiting[permit] = job
        self._models[permit] = model

    def load(self, model: str, most: int | None) -> tuple[float, int]:
        """The model's limit, and how many calls wait for it."""
        if service := self._services.get(model):
            return service.limit if math.isinf(service.limit) else int(service.limit), len(service.waiting)
        return self._most or most or math.inf, 0

    def grants(self) -> Iterator[Permit]:
        for service in self._services.values():
            while service.waiting and len(service.held) + 1 <= service.limit:
                permit = next(iter(service.waiting))
                del service.waiting[permit]
                service.held[permit] = service.cuts
                yield permit

    def throttled(self, permit: Permit) -> tuple[str, int] | None:
        """The model and its new limit, if this cuts it. Calls that began before the last cut say nothing new."""
        service = self._services.get(model := self._models.get(permit, ""))
        if not service or permit not in service.held:
            return None
        fresh, service.held[permit] = service.held[permit] == service.cuts, None
        if not fresh:
            return None
        service.cuts += 1
        service.limit = max(1, min(service.limit, len(service.held)) // 2)
        return model, int(service.limit)

    def release(self, permit: Permit) -> None:
        if service := self._services.get(self._models.pop(permit, "")):
            service.waiting.pop(permit, None)
            in_use = len(service.held)
            if service.held.pop(permit, None) is not None and in_use + 1 > service.limit:
                service.limit = min(service.most, service.limit + 1 / service.limit)

    def release_worker(self, worker: int) -> None:
        for permit in [permit for permit in self._models if permit[0] == worker]:
            self.release(permit)

    def turn_away(self, model: str) -> list[tuple[Permit, int | None]]:
        """Those that wait for the model, with their jobs."""
        waiting = list(self._services[model].waiting.items()) if model in self._services else []
        for permit, _ in waiting:
            self.release(permit)
        return waiting
