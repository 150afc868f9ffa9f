"""The notes by which a head tells its sweeps that a cloud provider refuses to launch workers.

A refusal stands until a launch follows it, so a user who looks at a waiting sweep later still sees the reason.
"""

import re
from collections.abc import Iterable

REFUSED = "{provider} refused a worker."
"""A note that reports a refusal starts with this sentence. The reason follows it."""
LAUNCHED = "{provider} has launched a worker again."
_ANY_PROVIDER = r"[\w ]+"


def standing(notes: Iterable[str], before: str | None = None) -> str | None:
    """Return the latest refusal in a sweep's notes, unless a launch followed it.

    `before` is the refusal that stood before these notes.
    """
    refusal = before
    for text in notes:
        if re.match(REFUSED.format(provider=_ANY_PROVIDER), text):
            refusal = text
        elif re.fullmatch(LAUNCHED.format(provider=_ANY_PROVIDER), text):
            refusal = None
    return refusal
