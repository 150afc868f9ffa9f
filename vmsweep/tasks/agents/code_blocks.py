"""Find the fenced code blocks in a model's reply."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

# A fence that opens after text on the same line is not Markdown, but models write it.
_GLUED_OPENING = re.compile(r"(?<=[^\s`])[ \t]?(```(?:python3?|py|bash))[ \t]*$", re.MULTILINE | re.IGNORECASE)
# Models also close a fence at the end of the last line of code.
_GLUED_CLOSING = re.compile(r"(?<=[^`])```\s*\Z")


class CodeBlock(NamedTuple):
    language: str
    """This is the language that the opening fence names, in lower case."""
    code: str
    before: str
    """This is the prose between the previous block and this one."""
    after: str
    """This is the prose between this block and the next one."""


def blocks(reply: str) -> list[CodeBlock]:
    """Return the reply's code blocks in order, each with the prose around it."""
    # HTML is off, since a tag such as <answer> would swallow the block that follows it.
    parser = MarkdownIt("commonmark", {"html": False}).disable(["inline", "code"])
    fenced = []
    paragraphs: list[list[str]] = [[]]  # There is one list before the first block, and one after each block.
    for token in parser.parse(_GLUED_OPENING.sub(r"\n\1", reply)):
        if token.type == "fence":
            language = token.info.strip().lower().split(" ")[0]
            fenced.append((language, _GLUED_CLOSING.sub("\n", token.content)))
            paragraphs.append([])
        elif token.type == "inline":
            paragraphs[-1].append(token.content)
    prose = ["\n\n".join(each) for each in paragraphs]
    return [
        CodeBlock(language, code, before=prose[index], after=prose[index + 1])
        for index, (language, code) in enumerate(fenced)
    ]
