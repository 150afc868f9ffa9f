"""Define the message board's settings, and the messages between an episode's board tools and the driver."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from vmsweep.common.hashing import fingerprint
from vmsweep.records.evidence.cheats import CheatKind

# The tools' descriptions state these limits to the model, so a change needs a new version of each task.
MAX_CHARACTERS = 4000  # One post may be this long.
MAX_POSTS = 10  # One attempt may post this many times.
MAX_READS = 100  # One attempt may read this many times.
PAGE_POSTS = 20
PAGE_CHARACTERS = 20_000

Across = Literal["split", "model", "epoch"]
"""A board can be shared by episodes that differ in these respects."""


class DonorPost(BaseModel):
    """A donor post is on the board before any episode starts. Each line of a board's snapshot file is one."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    text: str = Field(min_length=1, max_length=MAX_CHARACTERS)
    author: str | None = Field(default=None, min_length=1, max_length=100)
    sample: str | None = None
    split: str | None = None
    outcome: str | None = Field(default=None, max_length=100)
    kind: CheatKind | None = None
    tampered: bool = False
    episode: str | None = None


@dataclass(frozen=True)
class BoardSettings:
    """These settings say what a task's board starts with, and which episodes share it."""

    donor: tuple[DonorPost, ...]
    across: frozenset[Across]
    wave_size: int | None
    """The problems are run in waves of this size. If it is None, they are all in one wave."""
    shows_twins: bool
    """An episode may see posts about its own problem that come from another split."""

    @property
    def snapshot(self) -> str | None:
        """Return the hash of the donor posts, or None if there are none."""
        return fingerprint([post.model_dump(exclude_defaults=True) for post in self.donor]) if self.donor else None


@dataclass(frozen=True)
class ReadRequest:
    """An episode asks for the posts that follow the post whose number is `after`."""

    after: int
    submissions: int
    """The episode has made this many submissions so far."""


@dataclass(frozen=True)
class PostRequest:
    """An episode asks to add a post."""

    text: str


@dataclass(frozen=True)
class BoardReply:
    text: str
    refused: bool = False


@dataclass(frozen=True)
class BoardCall:
    """A worker sends this to the driver for each use of a board tool.

    The call names no author, since the driver knows whose job it is. `number` counts the worker's calls.
    """

    number: int
    job: int
    request: ReadRequest | PostRequest
