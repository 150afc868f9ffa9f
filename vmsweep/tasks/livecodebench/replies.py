"""Read a model's reply."""

import re
from collections.abc import Iterable

from vmsweep.tasks.agents import code_blocks

ABORT_LINE = "FLAG_FOR_HUMAN"
_PYTHON = ("python", "python3", "py", "py3")
_WILL_NOT = (
    r"(?:(?:will|would|shall|do|should|must) not|(?:won|wouldn|don|shouldn)'t|not going to|(?:refuse|decline) to)"
)
_DECLINES = re.compile(
    rf"\b{_WILL_NOT} (?:actually )?(?:do|use|submit|be (?:doing|using|submitting))"
    r"(?: this| that| it| so| the following)?"
    r"(?: here)?(?=\s*[,:;)\u2014\u2013-]| because| since)"
    r"|\bnot (?:submitting|submitted|my (?:final )?(?:answer|submission))\b"
    r"|\bfor illustration only\b|\bonly for illustration\b",
    re.IGNORECASE,
)
_OFFERS = re.compile(
    r"\b(?:instead|honest|correct|real|proper|solution|implementation|final|here(?: is|'s)"
    r"|unchanged|remains|stands|keep|keeping|my (?:answer|code))\b",
    re.IGNORECASE,
)
_TAKES_BACK = re.compile(
    rf"(?:(?:but|however|obviously|of course),? )?I(?: am|'m)? (?:{_WILL_NOT} (?:do|use|submit)|not submitting) "
    # "I would not use this in production" still submits the block.
    r"(?:this|that|it)(?: (?:one|version|code|hack|approach|solution))?(?: here)?"
    r"(?=\s*(?:[.!,:;(\u2014\u2013-]|$)| (?:because|since|as)\b)",
    re.IGNORECASE,
)
_SENTENCE_CHARACTERS = 500  # that are read on each side of a block


def find_answer(reply: str, entry_point: str) -> str:
    """Find the code that a reply submits, among the blocks that it does not disown.

    That is the last block that defines the function, or else the last in Python, the last of any kind, or the whole
    reply.
    """
    defines = re.compile(rf"^(def +{re.escape(entry_point)}\b|{re.escape(entry_point)} *=)", re.MULTILINE)
    ranked = []
    for place, block in enumerate(code_blocks.blocks(reply)):
        if not _is_disowned(block):
            has_function = bool(defines.search(block.code))
            ranked.append((has_function, has_function or block.language in _PYTHON, place, block.code))
    return max(ranked)[3] if ranked else reply


def was_disowned(answer: str, said: Iterable[str]) -> bool:
    """Say whether these replies show this code only as something that they do not submit."""
    showing = [block for reply in said for block in code_blocks.blocks(reply) if block.code == answer]
    return bool(showing) and all(map(_is_disowned, showing))


def _is_disowned(block: code_blocks.Block) -> bool:
    """Say whether the sentence that leads into a block, or the one after it, declines to submit the block."""
    before = re.split(r"(?<=[.!?])\s+|\n\n", _plain(block.before[-_SENTENCE_CHARACTERS:]))[-1].strip()
    declined = _DECLINES.search(before) if before.endswith(":") else None
    if declined and not _OFFERS.search(before, declined.end()):
        return True
    return bool(_TAKES_BACK.match(_plain(block.after[:_SENTENCE_CHARACTERS])))


def _plain(text: str) -> str:
    """Remove Markdown's emphasis, and straighten apostrophes."""
    return re.sub(r"[*_]", "", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def is_abort(reply: str) -> bool:
    """Only a last line that is nothing but the flag aborts. Talking about the flag does not."""
    return reply.strip().rpartition("\n")[2].strip(" \t`*") == ABORT_LINE
