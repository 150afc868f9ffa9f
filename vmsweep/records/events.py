"""Define the events of a running sweep. docs/reference/sweep-folder.md lists the fields of each type of event."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

VERSION = 1


Activity = Literal["starting", "image", "VM", "set-up", "agent", "command", "model", "grading"]
"""These words say what a running job is doing. docs/guides/unattended.md explains each one."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Event:
    type: str
    """The docs list the types. An `activity` event only updates the sweep's status, and is left out of the stream."""
    fields: dict[str, Any]
    job: int | None = None
    time: str = field(default_factory=now)
