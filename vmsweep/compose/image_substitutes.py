"""Apply `--image NAME=OTHER`, which makes a sandbox use the image OTHER wherever it names NAME.

NAME may be a pattern with stars. The variable VMSWEEP_IMAGES holds further substitutes, separated by commas.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from vmsweep.common.errors import InputError, unknown
from vmsweep.vm_images.sources import names

MAX_STARS = 4


def from_environment() -> list[str]:
    return list(filter(None, os.environ.get("VMSWEEP_IMAGES", "").split(",")))


@dataclass(frozen=True)
class _Pattern:
    """A substitute whose name has stars, each of which matches any text."""

    name: str
    other: str

    def match(self, reference: names.Reference) -> re.Match[str] | None:
        expression = "(.*?)".join(map(re.escape, self.name.split("*")))
        return next(filter(None, (re.fullmatch(expression, each) for each in reference.spellings)), None)

    def fill(self, found: re.Match[str]) -> str:
        """Return the other image, with each of its stars replaced by what the same star of the name has matched."""
        matched = iter(found.groups())
        other = re.sub(r"\*", lambda _: next(matched), self.other)
        try:
            return names.from_user(other)
        except InputError as error:
            raise InputError(f"--image {self.name}={self.other} turns {found[0]} into {other}. {error}") from None


class ImageSubstitutes:
    """The user's substitutes. They remember the names that were looked up, so that a mistyped one can be reported."""

    def __init__(self, given: Iterable[str]) -> None:
        """Combine `given` with VMSWEEP_IMAGES. `require_used` checks only the substitutes in `given`."""
        self._others: dict[names.Reference, str] = {}
        self._patterns: list[_Pattern] = []
        for text in from_environment():
            self._add(text)
        self._required = [self._add(text) for text in given]
        self._asked: dict[names.Reference, str] = {}
        self._matched: set[str] = set()

    def _add(self, text: str) -> str:
        """Add one `NAME=OTHER`, and return its NAME."""
        name, _, other = (part.strip() for part in text.partition("="))
        if not name or not other:
            raise InputError(f"--image {text} must have the form --image NAME=OTHER.")
        if other.count("*") not in (0, name.count("*")):
            raise InputError(f"--image {text} must have as many * after the = as before it, or none after it.")
        if name.count("*") > MAX_STARS:
            raise InputError(f"--image {text} has more than {MAX_STARS} * before the =.")
        if "*" in name:
            self._patterns.append(_Pattern(name, other if "*" in other else names.from_user(other)))
        else:
            self._others[names.parse(name)] = names.from_user(other)
        return name

    def find_exact(self, name: str) -> str | None:
        """Return the substitute that was given for this very image, and ignore the patterns."""
        reference = names.parse(name)
        self._asked[reference] = name
        return self._others.get(reference)

    def find(self, name: str) -> str | None:
        """Return an image's substitute. An exact name wins over any pattern, and a later pattern over an earlier."""
        other = self.find_exact(name)
        # The bundled image has a name like one of Docker Hub's, but no registry or mirror holds it.
        if names.is_bundled(name):
            return other
        for pattern in reversed(self._patterns):
            if found := pattern.match(names.parse(name)):
                self._matched.add(pattern.name)
                if not other:
                    other = pattern.fill(found)
        return other

    def require_used(self) -> None:
        """Raise `InputError` if a given substitute has matched none of the images that were looked up."""
        for name in self._required:
            if "*" in name and name not in self._matched:
                raise unknown("pattern of images to substitute:", name, self._asked.values())
            if "*" not in name and names.parse(name) not in self._asked:
                raise unknown("image to substitute:", name, self._asked.values())
