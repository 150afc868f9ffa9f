"""Notice that a model's service has stopped succeeding, and decide when to give up on it.

Callers pass the time in, so this module reads no clock and has no side effects.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

from vmsweep.driver.models.rate_limits import PermitId

DEFAULT_PATIENCE_MINUTES = 15
DOWN_SECONDS = 10  # After this long with nothing but failures, the other models stop waiting for this one.
SILENT_SECONDS = 60  # After this long without any answer, the user is told.
MANY_FAILURES = 10  # After this many failures in a row, the time between them counts as waiting too.


@dataclass
class _ServiceHealth:
    calls: dict[PermitId, bool] = field(default_factory=dict)
    """This maps each call under way to whether it has failed at least once."""
    batched: set[PermitId] = field(default_factory=set)
    """These calls are in a provider's batch, where a long wait is normal."""
    waited_seconds: float = 0
    """Some call has been under way for this long since the last success."""
    answer: str | None = None
    """This describes the latest failure, if no call has succeeded since."""
    failures: int = 0
    first_failure: float = 0
    last_failure: float = 0


class Outages:
    """This record follows the calls to each model, and says which models are slow, down or beyond hope."""

    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._services: dict[str, _ServiceHealth] = defaultdict(_ServiceHealth)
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
        service.answer = answer
        service.last_failure = now
        service.failures += 1

    def ended(self, model: str, permit: PermitId, succeeded: bool) -> None:
        service = self._services[model]
        service.calls.pop(permit, None)
        service.batched.discard(permit)
        if succeeded:
            service.waited_seconds = 0
            service.answer = None
            service.failures = 0

    def advance(self, now: float) -> None:
        """Add the time since the last `advance` to the wait of each model that has an unbatched call under way."""
        for service in self._services.values():
            if self._now is not None and len(service.calls) > len(service.batched):
                service.waited_seconds += now - self._now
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
            elif service.calls and service.waited_seconds >= SILENT_SECONDS:
                found[model] = f"no answer for {timedelta(minutes=service.waited_seconds // 60)}"
        return found

    def given_up(self) -> dict[str, str]:
        """Return the models that have had no success for too long, each with the reason to give the user."""
        found = {}
        for model, service in self._services.items():
            # Calls that fail at once, and are not tried again, add up to hardly any time under way.
            failing_for = service.last_failure - service.first_failure if service.failures >= MANY_FAILURES else 0
            if max(service.waited_seconds, failing_for) >= self._patience_seconds:
                minutes = self._patience_seconds / 60
                answer = f"Its last answer was: {service.answer}" if service.answer else "It has not answered at all."
                found[model] = (
                    f"The model {model} has had no successful call for {minutes:g} minutes, so its cells "
                    f"are stopped. The same command resumes them, and --model-patience waits longer. {answer}"
                )
        return found
