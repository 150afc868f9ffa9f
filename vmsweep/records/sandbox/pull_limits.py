"""Describe a registry's limit on pulls: what is left of it, and what the user can do about it."""

import math
from dataclasses import dataclass

from vmsweep.common.errors import Unavailable

HUB = "docker.io"
RETRY_SECONDS = 60


@dataclass(frozen=True)
class PullAllowance:
    """This holds what a registry has said about the pulls that one node may make."""

    host: str
    remaining: int | None = None
    """This is None if the registry names no limit."""
    limit: int | None = None
    window_seconds: int | None = None
    has_login: bool = False
    retry_seconds: int = RETRY_SECONDS
    """If no pull is left, the node waits this long before it asks again."""
    refusal: str | None = None
    """If the registry refused the image for a cause other than its limit, this gives the cause."""

    @property
    def terms(self) -> str:
        """Describe the limit in brackets, after a space. The text is empty if the registry has not named it."""
        if not (self.limit and self.window_seconds):
            return ""
        who = "with your login" if self.has_login else "without a login"
        return f" (it allows {self.limit:,} in {_duration(self.window_seconds)} {who})"

    def ways_out(self, has_swe_images: bool) -> list[str]:
        """Return a sentence for each thing that the user can do to avoid the limit."""
        ways = []
        if self.has_login:
            ways.append(f"Run `docker login {self.host}` with an account that has a higher limit.")
        else:
            ways.append(f"Run `docker login {self.host}`, since an account usually has a higher limit.")
        if self.host == HUB:
            ways.append("Pull the same images through a mirror, with --image-source HOST.")
        else:
            ways.append(
                f"Pull the same images from another registry. If your --image-source or --image names {self.host}, "
                f"change that. If not, add --image '{self.host}/*=HOST/*'."
            )
        if has_swe_images:
            ways.append(
                "Use Epoch AI's builds of the SWE-bench images, with --image-source epoch. "
                "A sweep that has begun needs another --out for that."
            )
        return ways


@dataclass(frozen=True)
class PullNeed:
    """This counts what one node has still to pull from one registry."""

    host: str
    images: int
    stacks: frozenset[str]
    """The stacks with these keys need those images."""
    has_swe_images: bool
    """The node needs official SWE-bench images from this registry, which `--image-source epoch` would replace."""
    allowance: PullAllowance | None
    """This is None if the registry did not answer."""

    def doubt(self) -> str | None:
        """Say why the pulls could not be compared with the limit. Return None if they could."""
        start = f"The sweep needs {count_with_noun(self.images, 'pull')} from {self.host}"
        if self.allowance is None:
            return f"{start}, which did not answer."
        if self.allowance.refusal:
            return f"{start}, which refused the first of them: {self.allowance.refusal}"
        return None

    def shortfall(self) -> str | None:
        """Say that the pulls do not fit in what is left, with the ways out. Return None if they do fit."""
        allowance = self.allowance
        if allowance is None or allowance.remaining is None or self.images <= allowance.remaining:
            return None
        wait = ""
        if allowance.limit and allowance.window_seconds:
            windows = math.ceil((self.images - allowance.remaining) / allowance.limit)
            wait = f", for up to {_duration(windows * allowance.window_seconds)}"
        return "\n  ".join(
            [
                f"The sweep needs {count_with_noun(self.images, 'pull')} from {self.host}, which has "
                f"{allowance.remaining:,} left{allowance.terms}. At the limit, episodes whose images are cached go "
                f"on, and the others wait{wait}. To avoid the wait, stop the sweep and do one of these:",
                *allowance.ways_out(self.has_swe_images),
            ]
        )


class PullLimit(Unavailable):
    """A registry gives no more images for now. A sweep waits for it, and counts no failure."""

    allowance: PullAllowance


def count_with_noun(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 pull` or `2 pulls`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _duration(seconds: int) -> str:
    if seconds >= 3600:
        return count_with_noun(round(seconds / 3600), "hour")
    if seconds >= 60:
        return count_with_noun(round(seconds / 60), "minute")
    return count_with_noun(seconds, "second")
