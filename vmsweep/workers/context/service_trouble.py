"""Remember how the models' services have failed one job, so that their failure is not taken for the model's."""

import re
from dataclasses import dataclass, field

from vmsweep.inspect_api import full_context

# Inspect's errors for a failed call. The first holds a dump of the request, and the second holds no cause at all.
_WRAPPED_FAILURE = re.compile(r"ModelGenerateError|Request:(\n|\\n)\W|RetryError")


@dataclass
class ServiceTrouble:
    """This records the waits and failures that the models' services have caused one job."""

    waits: list[tuple[float, float]] = field(default_factory=list)
    """Each pair is the wall-clock start and end of the time that a call lost to its permit and to failed attempts."""
    outage: str | None = None
    """This describes the transient failure that the job's latest call ended with, if that call never succeeded."""
    agents_outage: str | None = None
    """This keeps the value that `outage` had when the agent finished, which a scorer's successful call cannot clear."""
    too_large: str | None = None
    """This describes a request that was larger than the account's limits allow, if the job made one."""
    failure: tuple[str, str] | None = None
    """This holds the start of the latest error as the service's library words it, and the line to show in its place."""
    overflow: full_context.Overflow = field(default_factory=full_context.Overflow)

    def in_the_services_words(self, cause: str) -> str:
        """Return the service's own answer if this cause of an error is the latest failed call, or else the cause."""
        if self.failure:
            error_start, line_to_show = self.failure
            if error_start in cause or _WRAPPED_FAILURE.search(cause):
                return line_to_show
        return cause

    def seconds_lost(self, start: float, end: float) -> float:
        """Return for how much of this period at least one call was waiting."""
        lost = 0.0
        for began, ended in sorted(self.waits):
            began, ended = max(began, start), min(ended, end)
            if ended > began:
                lost += ended - began
                start = ended  # Time in which several calls were waiting counts once.
        return lost
