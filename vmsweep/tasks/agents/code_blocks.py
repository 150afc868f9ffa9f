"""The code blocks of a model's reply."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

# A fence that opens after text on the same line is not Markdown, but models write it.
_GLUED_OPENING = re.compile(r"(?<=[^\s`])[ \t]?(```(?:python3?|py|bash))[ \t]*$", re.MULTILINE | re.IGNORECASE)


class Block(NamedTuple):
    language: str
    """In lower case."""
    code: str
    before: str
    """The text since the block before."""
    after: str
    """The text up to the next block."""


def blocks(reply: str) -> list[Block]:
    # With no HTML, since a tag such as <answer> would swallow the block that follows it.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["inline", "code"])
    fenced, texts = [], [list[str]()]
    for token in parser.parse(_GLUED_OPENING.sub(r"\n\1", reply)):
        if token.type == "fence":
            language = token.info.strip().lower().split(" ")[0]
            fenced.append((language, re.sub(r"(?<=[^`])```\s*\Z", "\n", token.content)))
            texts.append([])
        elif token.type == "inline":
            texts[-1].append(token.content)
    between = ["\n\n".join(each) for each in texts]
    return [Block(*block, between[place], between[place + 1]) for place, block in enumerate(fenced)]
