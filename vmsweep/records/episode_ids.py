"""How an episode is identified, in code and by a user."""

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


def readings(text: str) -> list[tuple[str, str, int | None]]:
    """Each as the start of a cell's id, a sample's id and an epoch. The likeliest first: an id may hold colons."""
    found: list[tuple[str, str, int | None]] = []
    for cell, epoch in [
        ("([0-9a-f]+):", r":(\d{1,9})"),
        ("()", "()"),
        ("([0-9a-f]{4,}):", "()"),
        ("()", r":(\d{1,9})"),
    ]:
        if match := re.fullmatch(f"{cell}(.+){epoch}", text, re.DOTALL):
            found.append((match[1], match[2], int(match[3]) if match[3] else None))
    return found
