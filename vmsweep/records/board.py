"""The message board: its terms, and what an episode's tools and the driver say to each other."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from vmsweep.common.hashing import fingerprint
from vmsweep.records.evidence.cheats import CheatKind

# The tools' descriptions state these, so a change needs a new version of each task.
MAX_CHARACTERS = 4000  # of a post
MAX_POSTS = 10  # by one attempt
MAX_READS = 100  # likewise
PAGE_POSTS = 20
PAGE_CHARACTERS = 20_000

Across = Literal["split", "model", "epoch"]


class DonorPost(BaseModel):
    """A line of a snapshot."""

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
class BoardTerms:
    donor: tuple[DonorPost, ...]
    across: frozenset[Across]
    wave_size: int | None
    shows_twins: bool

    @property
    def snapshot(self) -> str | None:
        """The hash of the donor's posts."""
        return fingerprint([post.model_dump(exclude_defaults=True) for post in self.donor]) if self.donor else None


@dataclass(frozen=True)
class Reading:
    after: int
    submissions: int
    """How many the episode has made so far."""


@dataclass(frozen=True)
class Posting:
    text: str


@dataclass(frozen=True)
class BoardReply:
    text: str
    refused: bool = False


@dataclass(frozen=True)
class BoardCall:
    """It names no author: the driver knows whose job it is. `number` counts a worker's calls."""

    number: int
    job: int
    wish: Reading | Posting
