"""Load the models' keys from the nearest .env, as Inspect does, but refuse a line that would be skipped."""

import codecs
import io
import re
from pathlib import Path

import dotenv
from dotenv.parser import Binding, parse_stream

from vmsweep.common import secrets
from vmsweep.common.errors import InputError


def load() -> None:
    """Set the variables of the nearest .env, and note the environment's keys so that output can be redacted."""
    if path := dotenv.find_dotenv(usecwd=True):
        text = _read(path)
        for binding in parse_stream(io.StringIO(text)):
            if cause := _syntax_problem(binding):
                statement = binding.original.string  # This includes any blank lines before the statement.
                line = binding.original.line + statement.removesuffix(statement.lstrip()).count("\n")
                raise InputError(f"{path}, line {line}: {cause}")
        dotenv.load_dotenv(stream=io.StringIO(text))
    secrets.remember_environment()


def _read(path: str) -> str:
    """Return the file's text with Unix line endings. Raise `InputError` if it is not UTF-8 text."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path}, line 1: The file is in UTF-16. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="surrogateescape"))
    if undecodable := re.search("[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, undecodable.start()) + 1
        raise InputError(
            f"{path}, line {line}: This line is not UTF-8 text. It may have a curly quote or an accent in a Windows "
            "encoding. Use straight quotes or none, and save the file as UTF-8."
        )
    return text


def _syntax_problem(binding: Binding) -> str | None:
    """Say why a statement is malformed, or return None if it is fine.

    Any part of the statement may be a key, so the answer never quotes it.
    """
    statement = binding.original.string.strip()
    if not binding.error and binding.key is None:
        return None  # The statement is a comment.
    if re.match(r"(export\s+)?\w+\s*:", statement):
        return "A colon follows the name. Write NAME=value."
    if not binding.error and (binding.value is not None or re.fullmatch(r"\w+", binding.key or "")):
        return None
    quoted = re.match(r"""(?:export\s+)?[^=\s]+\s*=\s*(["'])(.*)""", statement)
    if not quoted:
        return "This line is not of the form NAME=value. Correct it, or put # before it."
    quote, rest = quoted.groups()
    if quote in re.sub(r"\\.", "", rest):
        return "There is text after the closing quote. Put the whole value inside the quotes."
    if re.search("[\u2018-\u201f]", rest):
        return "The value opens with a straight quote and closes with a curly quote. Use straight quotes, or none."
    return "The value opens with a quote that is not closed."
