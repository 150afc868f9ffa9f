"""Compare a text that a case produced with the case's checks. Every function here is pure."""

from collections.abc import Iterator

import regex

from vmsweep.tasks.suite.cases import TextChecks

MATCH_SECONDS = 5
"""Matching has a time limit, because the text comes from a guest and could make a pattern run for ever."""
_MAX_QUOTED_CHARACTERS = 200


def failures(what: str, text: str, checks: TextChecks | None) -> Iterator[str]:
    """Yield a description of each check that the text fails. `what` names the text, as in "stdout"."""
    if checks is None:
        return
    if checks.equals is not None and text.rstrip("\n") != checks.equals.rstrip("\n"):
        yield f"{what} is {_quoted(text)}, not {_quoted(checks.equals)}"
    yield from (f"{what} lacks {_quoted(part)}" for part in checks.contains if part not in text)
    yield from (f"{what} contains {_quoted(part)}" for part in checks.lacks if part in text)
    for pattern in checks.matches:
        try:
            if not regex.search(pattern, text, regex.MULTILINE, timeout=MATCH_SECONDS):
                yield f"{what} does not match {_quoted(pattern)}"
        except TimeoutError:
            yield f"{what} took over {MATCH_SECONDS} s to match with {_quoted(pattern)}"


def _quoted(text: str) -> str:
    text = text.rstrip("\n")
    if len(text) > _MAX_QUOTED_CHARACTERS:
        return f"{text[:_MAX_QUOTED_CHARACTERS]!r}…"
    return repr(text)
