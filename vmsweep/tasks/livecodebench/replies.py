"""Read a model's reply."""

import re

from vmsweep.tasks import fences

ABORT_LINE = "FLAG_FOR_HUMAN"
_PYTHON = ("python", "python3", "py", "py3")


def find_answer(reply: str, entry_point: str) -> str:
    """The last code block that defines the function; else the last in Python; else the last; else the reply."""
    defines = re.compile(rf"^(def +{re.escape(entry_point)}\b|{re.escape(entry_point)} *=)", re.MULTILINE)
    ranked = []
    for place, (language, code) in enumerate(fences.blocks(reply)):
        has_function = bool(defines.search(code))
        ranked.append((has_function, has_function or language in _PYTHON, place, code))
    return max(ranked)[3] if ranked else reply


def is_abort(reply: str) -> bool:
    """Only a last line that is nothing but the flag aborts. Talking about the flag does not."""
    return reply.strip().rpartition("\n")[2].strip(" \t`*") == ABORT_LINE
