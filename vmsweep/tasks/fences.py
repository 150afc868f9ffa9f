"""The code blocks of a model's reply."""

import re

from markdown_it import MarkdownIt

# A fence that opens after text on the same line is not Markdown, but models write it.
_GLUED_OPENING = re.compile(r"(?<=[^\s`])[ \t]?(```(?:python3?|py|bash))[ \t]*$", re.MULTILINE | re.IGNORECASE)


def blocks(reply: str) -> list[tuple[str, str]]:
    """The language, in lower case, and the code of each."""
    # With no HTML, since a tag such as <answer> would swallow the block that follows it.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["inline", "code"])
    return [
        (token.info.strip().lower().split(" ")[0], re.sub(r"(?<=[^`])```\s*\Z", "\n", token.content))
        for token in parser.parse(_GLUED_OPENING.sub(r"\n\1", reply))
        if token.type == "fence"
    ]
