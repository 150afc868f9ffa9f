"""Notice that a model's service has stopped succeeding, and decide when to give up on it. Pure: time is passed in."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

from vmsweep.driver.models.rate_limits import PermitId

DEFAULT_PATIENCE_MINUTES = 15
DOWN_SECONDS = 10  # of nothing but failures, after which the other models stop waiting for this one
SILENT_SECONDS = 60  # without any answer, after which the user is told
MANY_FAILURES = 10


@dataclass
class _Service:
    calls: dict[PermitId, bool] = field(default_factory=dict)
    """The calls under way, and whether each has failed at least once."""
    batched: set[PermitId] = field(default_factory=set)
    waited: float = 0
    """For how many seconds some call has been under way since the last success."""
    answer: str | None = None
    """The latest failure, if no call has succeeded since."""
    failures: int = 0
    first_failure: float = 0
    last_failure: float = 0


class Outages:
    def __init__(self, patience_seconds: float) -> None:
        self._patience = patience_seconds
        self._services: dict[str, _Service] = defaultdict(_Service)
        self._now: float | None = None

    def began(self, model: str, permit: PermitId, batched: bool = False) -> None:
        service = self._services[model]
        service.calls[permit] = False
        if batched:
            service.batched.add(permit)

    def failed(self, model: str, permit: PermitId, answer: str, now: float) -> None:
        service = self._services[model]
        service.calls[permit] = True
        service.batched.discard(permit)
        if service.answer is None:
            service.first_failure = now
        service.answer, service.last_failure = answer, now
        service.failures += 1

    def ended(self, model: str, permit: PermitId, succeeded: bool) -> None:
        service = self._services[model]
        service.calls.pop(permit, None)
        service.batched.discard(permit)
        if succeeded:
            service.waited, service.answer, service.failures = 0, None, 0

    def advance(self, now: float) -> None:
        """Count the time since the last call of this method. Time in which nobody calls a model says nothing of it."""
        for service in self._services.values():
            if self._now is not None and len(service.calls) > len(service.batched):
                service.waited += now - self._now
        self._now = now

    def down(self) -> set[str]:
        """Return the models whose calls have all been failing for some time. A model that is only slow is not down."""
        return {
            model
            for model, service in self._services.items()
            if service.answer
            and service.calls
            and all(service.calls.values())
            and (self._now or 0) - service.first_failure >= DOWN_SECONDS
        }

    def waiting(self) -> dict[str, str]:
        """Say, for each model that keeps the sweep waiting, what its service has answered."""
        found = {}
        for model, service in self._services.items():
            if service.calls and service.answer:
                found[model] = service.answer
            elif service.calls and service.waited >= SILENT_SECONDS:
                found[model] = f"no answer for {timedelta(minutes=service.waited // 60)}"
        return found

    def hopeless(self) -> dict[str, str]:
        """Return the models that have had no success for too long, each with the reason to give the user."""
        found = {}
        for model, service in self._services.items():
            # Calls that fail at once, and are not tried again, add up to hardly any time under way.
            failing_for = service.last_failure - service.first_failure if service.failures >= MANY_FAILURES else 0
            if max(service.waited, failing_for) >= self._patience:
                answer = f"Its last answer was: {service.answer}" if service.answer else "It has not answered at all."
                found[model] = (
                    f"The model {model} has had no successful call for {self._patience / 60:g} minutes, so its cells "
                    f"are stopped. The same command resumes them, and --model-patience waits longer. {answer}"
                )
        return found
