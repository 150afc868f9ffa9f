"""Identify an episode, both in code and in the text that a user types."""

import re
from typing import NamedTuple

FORMS = "CELL:SAMPLE:EPOCH, as in the report; or SAMPLE, CELL:SAMPLE or SAMPLE:EPOCH where that leaves only one"


class EpisodeKey(NamedTuple):
    """This identifies one episode of a sweep. All attempts at the episode, and its grade jobs, share the key."""

    cell: str
    sample: str
    """This is the sample's id as text, even if the task gave it a number."""
    epoch: int


def name(cell: str, sample: object, epoch: int) -> str:
    return f"{cell}:{sample}:{epoch}"


def possible_meanings(text: str) -> list[tuple[str, str, int | None]]:
    """Return each way to read a typed name as the start of a cell's id, a sample's id and an epoch.

    A sample's id may hold colons, so there can be several readings. The likeliest comes first.
    """
    found: list[tuple[str, str, int | None]] = []
    for cell, epoch in [
        ("([0-9a-f]+):", r":(\d{1,9})"),  # CELL:SAMPLE:EPOCH
        ("()", "()"),  # SAMPLE
        ("([0-9a-f]{4,}):", "()"),  # CELL:SAMPLE
        ("()", r":(\d{1,9})"),  # SAMPLE:EPOCH
    ]:
        if match := re.fullmatch(f"{cell}(.+){epoch}", text, re.DOTALL):
            found.append((match[1], match[2], int(match[3]) if match[3] else None))
    return found
