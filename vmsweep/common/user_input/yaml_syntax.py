"""Parse YAML that a person typed. Where YAML would silently drop part of what was typed, refuse it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import scalars, size_guard

LineNamer = Callable[[int], str]
"""Such a function names a line, counted from 1, for the start of an error message."""

_STANDARD = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")}
_COMMAND_KEYS = ("command", "setup")
_TEXT_KEYS = ("equals", "contains", "lacks", "matches", "text")
_COMMENT = re.compile(r"([ \t]+)(#[^\r\n]*)")
_NUMBERS = re.compile(r"\[[0-9.,\s]*\]")
_THOUSANDS = re.compile(r"\b([0-9]{1,3},000)\b")
_PAIRS = re.compile(r"\[\s*([0-9]+,[0-9]+)(?:,\s+[0-9]+,[0-9]+)+\s*\]")
_BLANKS = re.compile(r"[ \t]+")


class SeparatingTabs:
    """Mixed into a reader of PyYAML or ruamel.yaml, this lets a tab separate things, as YAML's specification does.

    Their scanners look for spaces with `peek`, and copy a value's text with `prefix`, so values keep their tabs.
    """

    index: int
    separating: frozenset[int] = frozenset()

    def peek(self, index: int = 0) -> str:
        return " " if self.index + index in self.separating else super().peek(index)  # type: ignore[misc]


def separating_tabs(text: str) -> frozenset[int]:
    """Return the positions of the tabs that neither indent a line nor follow a backslash."""
    if "\t" not in text:
        return frozenset()
    found: list[int] = []
    for blanks in _BLANKS.finditer(text):
        start, end = blanks.span()
        before, after = text[start - 1 : start], text[end : end + 1]
        indents = before in "\r\n" and after not in "\r\n" and (after, text[start]) != ("#", "\t")
        if not indents:
            first = start + 1 if before == "\\" and after not in "\r\n" else start
            found += (position for position in range(first, end) if text[position] == "\t")
    return frozenset(found)


def refuse_tag(tag: str | None, where: str) -> None:
    """Refuse a tag that is not standard. YAML takes a leading `!` for a tag, which turns `! grep` into `grep`."""
    if tag is not None and tag not in _KNOWN_TAGS:
        raise InputError(
            f"{where}: YAML takes {tag.replace(_STANDARD, '!!')} for a tag, and not for part of the value. "
            "Put the whole value in quotes."
        )


def only_document(roots: Iterable[Any], place: LineNamer) -> Any:
    """Return the root node of the one document that is not empty, so that a final `---` does no harm."""
    found = None
    for root in roots:
        if root.id == "scalar" and not root.value and not root.style:
            continue
        if found is not None:
            raise InputError(f"{place(root.start_mark.line + 1)}: a second document begins here. Remove the ---.")
        found = root
    return found


def syntax_advice(text: str, line: int, problem: str) -> str:
    """Return a sentence that names the likely cause of a syntax error, which is on `line` or shortly before it."""
    lines = "\n".join(text.split("\n")[max(0, line - 4) : line])
    if re.search(r"^```", text, re.MULTILINE):
        return "Remove the lines of ``` around the text."
    if ":\N{NO-BREAK SPACE}" in lines:
        return "There is a no-break space after a colon, as in text from a web page. Type a plain space."
    if r"'\t'" in problem:
        return "Indent with spaces, not tabs."
    if "escape" in problem:
        return "Put text that has backslashes in single quotes."
    return "Check the indentation, and put a value in quotes if it holds ': ' or begins with punctuation."


def whole_characters(text: str) -> str:
    """Join the two escapes, as in "\\ud83d\\ude00", in which JSON writes one emoji. Half a pair is a `UnicodeError`."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")


class _Loader(SeparatingTabs, yaml.SafeLoader):
    """A YAML loader that refuses unknown tags, notes unused anchors, and leaves ambiguous scalars untyped."""

    def __init__(self, text: str, subject: str, place: LineNamer, as_written: bool) -> None:
        super().__init__(text)
        self.separating = separating_tabs(text)
        self.place = place
        self.as_written = as_written
        self.guard = size_guard.SizeGuard(subject)
        self.unused_anchors: dict[yaml.Node, str] = {}
        self.tagged: set[yaml.Node] = set()

    def peek(self, index: int = 0) -> str:
        character = super().peek(index)
        return " " if character == "\t" and self.flow_level else character  # Between brackets, no tab indents.

    def check_plain(self) -> bool:
        """Let an unquoted value begin with `@`, as `@FILE` does, although YAML reserves that character."""
        return self.peek() == "@" or bool(super().check_plain())

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self.guard.add(None)  # Counting each node stops the parsing of a file with far too many values early.
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            assert node is not None
            self.unused_anchors.pop(node, None)
            return node
        refuse_tag(event.tag, self.place(event.start_mark.line + 1))
        node = super().compose_node(parent, index)
        assert node is not None
        if event.anchor:
            self.unused_anchors[node] = event.anchor
        if event.tag:
            if not isinstance(node, yaml.ScalarNode) and event.tag not in (f"{_STANDARD}map", f"{_STANDARD}seq"):
                raise InputError(f"{self.place(event.start_mark.line + 1)}: this tag is for one value. Remove it.")
            self.tagged.add(node)
        return node

    def roots(self) -> Iterator[yaml.Node | None]:
        while self.check_node():
            yield self.get_node()

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.tag == f"{_STANDARD}null":
            return super().construct_object(node, deep)
        where = self.place(node.start_mark.line + 1)
        try:
            if node in self.tagged and not self.as_written:
                return super().construct_object(node, deep)
            text = whole_characters(node.value) if node.style == '"' else node.value
        except UnicodeError:
            raise InputError(f"{where}: a \\u escape is only half of a character. Type the character itself.") from None
        except (ValueError, LookupError):
            raise InputError(f"{where}: {node.value} is not of the type that its tag names. Remove the tag.") from None
        if node.style or self.as_written:
            return text
        return scalars.unquoted(text, node.tag.removeprefix(_STANDARD), where)


def parse(
    text: str, subject: str, place: LineNamer, *, as_written: bool = False, is_flag: bool = False
) -> tuple[Any, yaml.Node | None]:
    """Return the value and its root node. Raise `yaml.YAMLError` for bad syntax, and `InputError` for other mistakes.

    With `as_written`, every scalar but null is text. Otherwise the value may hold `scalars.UntypedScalar` objects.
    `is_flag` marks one line that was typed for a flag, in which nobody means to write a comment.
    """
    loader = _Loader(text, subject, place, as_written)
    try:
        root = only_document(loader.roots(), place)
    except RecursionError:
        raise size_guard.too_deep(subject) from None
    except (ValueError, OverflowError):
        raise InputError(f"{place(loader.line + 1)}: an escape names no character. Use single quotes.") from None
    if root is None:
        return None, None
    size_guard.SizeGuard(subject).add(root)
    for key, node in walk(root):
        if isinstance(node, yaml.MappingNode):
            if node.flow_style:
                _check_flow_keys(node, text, place)
            _refuse_repeats(node, place)
        elif isinstance(node, yaml.SequenceNode) and node.flow_style:
            _check_numbers(node, text, place)
        elif isinstance(node, yaml.ScalarNode) and not node.style:
            _check_unquoted(key, node, text, loader, is_flag)
    return loader.construct_document(root), root


def outline(text: str) -> yaml.Node | None:
    """Return the YAML nodes of JSON text, which serve to find lines, or None if YAML cannot parse the text."""
    try:
        return _Loader(text.replace("\t", " "), "", str, as_written=True).get_single_node()
    except (yaml.YAMLError, RecursionError, InputError):
        return None


def walk(root: yaml.Node | None) -> Iterator[tuple[str, yaml.Node]]:
    """Yield each node once, in the order of the text, with the key that it is under. A key's own node gets ""."""
    waiting, seen = [("", root)], set()
    while waiting:
        key, node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield key, node
        if isinstance(node, yaml.SequenceNode):
            waiting += ((key, item) for item in reversed(node.value))
        elif isinstance(node, yaml.MappingNode):
            for name, item in reversed(node.value):
                waiting += [(name.value if isinstance(name, yaml.ScalarNode) else "", item), ("", name)]


def _refuse_repeats(mapping: yaml.MappingNode, place: LineNamer) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise InputError(f"{place(key.start_mark.line + 1)}: {key.value} is given twice. Remove one.")
            seen.add(key.value)


def _check_flow_keys(mapping: yaml.MappingNode, text: str, place: LineNamer) -> None:
    """Refuse a key between braces that was not meant as one. YAML reads `{a: 0,15}` as `a: 0` and a key `15`."""
    previous = None
    for key, value in mapping.value:
        is_bare = isinstance(key, yaml.ScalarNode) and not key.style and value.value == "" and not value.style
        if is_bare and ":" not in text[key.end_mark.index : value.start_mark.index]:
            where = place(key.start_mark.line + 1)
            if isinstance(previous, yaml.ScalarNode) and previous.value and not previous.style:
                raise InputError(
                    f"{where}: the comma in {previous.value},{key.value} ends the value, and makes {key.value} a key. "
                    "Write a number with a decimal point and no commas, and put text that has a comma in quotes."
                )
            if ":" in key.value:
                raise InputError(f"{where}: YAML reads {key.value} as one key. Put a space after the colon.")
        previous = value


def _check_numbers(sequence: yaml.SequenceNode, text: str, place: LineNamer) -> None:
    """Refuse a list whose commas are plainly inside its numbers, as in `[100,000]` or `[0,5, 0,7]`."""
    typed = text[sequence.start_mark.index : sequence.end_mark.index]
    if _NUMBERS.fullmatch(typed) and (found := _THOUSANDS.search(typed) or _PAIRS.fullmatch(typed)):
        raise InputError(
            f"{place(sequence.start_mark.line + 1)}: the comma makes two values of {found[1]}. "
            "Write a number with a decimal point and no commas, and put a space after a comma between two values."
        )


def _check_unquoted(key: str, node: yaml.ScalarNode, text: str, loader: _Loader, is_flag: bool) -> None:
    """Refuse free text whose first word YAML takes for an anchor, or whose end it takes for a comment."""
    where = loader.place(node.start_mark.line + 1)
    if re.match(r"[\w./-]+:\N{NO-BREAK SPACE}", node.value) and not key.endswith("prompt") and key not in _TEXT_KEYS:
        raise InputError(f"{where}: there is a no-break space after the colon. Type a plain space, or use quotes.")
    is_prose = key.endswith("prompt") or key in _TEXT_KEYS or bool(re.search(r"\w \w", node.value))
    if node in loader.unused_anchors and (is_prose or is_flag or key in _COMMAND_KEYS):
        raise InputError(
            f"{where}: YAML takes &{loader.unused_anchors[node]} for an anchor, which nothing uses. "
            "Remove it, or put the whole value in quotes."
        )
    found = _COMMENT.match(text, node.end_mark.index)
    if not found:
        return
    gap, comment = found.groups()
    splits_quotes = any(node.value.count(quote) % 2 and comment.count(quote) % 2 for quote in "'\"")
    # A shell ends a command at the same place, and two spaces are the usual way to set a comment apart.
    could_be_text = is_prose and key not in _COMMAND_KEYS and gap == " "
    begins_a_word = bool(comment[1:2].strip())
    splits_a_prompt = key.endswith("prompt") and " " in node.value and node.value[-1].isalnum()
    if is_flag or splits_quotes or (could_be_text and (begins_a_word or splits_a_prompt)):
        advice = "" if is_flag or splits_quotes else " If it is a comment, put two spaces before the #."
        raise InputError(
            f"{where}: YAML takes {comment[:40]!r} for a comment, and drops it. Put the whole value in quotes.{advice}"
        )
