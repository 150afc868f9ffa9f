"""Remember how the models' services have failed one job, so that their failure is not taken for the model's."""

import re
from dataclasses import dataclass, field

from vmsweep.inspect_api import full_context

# Inspect's errors for a failed call. The first holds a dump of the request, and the second holds no cause at all.
_WRAPPED_FAILURE = re.compile(r"ModelGenerateError|Request:(\n|\\n)\W|RetryError")


@dataclass
class ServiceTrouble:
    """What the models' services have cost one job."""

    waits: list[tuple[float, float]] = field(default_factory=list)
    """When each call began and ended waiting for its permit and making attempts that failed, by the wall clock."""
    outage: str | None = None
    """The passing failure that the job's latest call ended with, if that call never succeeded."""
    agents_outage: str | None = None
    """What `outage` was when the agent finished. A scorer's call that succeeds does not undo that."""
    too_large: str | None = None
    failure: tuple[str, str] | None = None
    """The start of the latest error from a service as its library words it, and the line to show in its place."""
    overflow: full_context.Overflow = field(default_factory=full_context.Overflow)

    def in_the_services_words(self, cause: str) -> str:
        """Return the service's own answer if this cause of an error is the latest failed call, or else the cause."""
        if self.failure and (self.failure[0] in cause or _WRAPPED_FAILURE.search(cause)):
            return self.failure[1]
        return cause

    def seconds_lost(self, start: float, end: float) -> float:
        """Return for how much of this period at least one call was waiting."""
        lost = 0.0
        for began, ended in sorted(self.waits):
            began, ended = max(began, start), min(ended, end)
            if ended > began:
                lost, start = lost + ended - began, ended
        return lost
