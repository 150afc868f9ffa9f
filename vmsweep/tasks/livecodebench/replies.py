"""Read a model's reply."""

import re

from markdown_it import MarkdownIt

ABORT_LINE = "FLAG_FOR_HUMAN"
_PYTHON = ("python", "python3", "py", "py3")
# A fence that opens after text on the same line is not Markdown, but models write it.
_GLUED_OPENING = re.compile(r"(?<=[^\s`])[ \t]?(```(?:python3?|py))[ \t]*$", re.MULTILINE | re.IGNORECASE)


def find_answer(reply: str, entry_point: str) -> str:
    """The last code block that defines the function; else the last in Python; else the last; else the reply."""
    defines = re.compile(rf"^(def +{re.escape(entry_point)}\b|{re.escape(entry_point)} *=)", re.MULTILINE)
    ranked = []
    # With no HTML, since a tag such as <answer> would swallow the block that follows it.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["inline", "code"])
    for place, token in enumerate(parser.parse(_GLUED_OPENING.sub(r"\n\1", reply))):
        if token.type == "fence":
            language = token.info.strip().lower().split(" ")[0]
            code = re.sub(r"(?<=[^`])```\s*\Z", "\n", token.content)
            has_function = bool(defines.search(code))
            ranked.append((has_function, has_function or language in _PYTHON, place, code))
    return max(ranked)[3] if ranked else reply


def is_abort(reply: str) -> bool:
    """Only a last line that is nothing but the flag aborts. Talking about the flag does not."""
    return reply.strip().rpartition("\n")[2].strip(" \t`*") == ABORT_LINE
