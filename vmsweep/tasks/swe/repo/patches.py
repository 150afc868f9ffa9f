"""Read a patch."""

import codecs
import re
from pathlib import PurePosixPath

from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet


def files(patch: str) -> dict[str, bool]:
    """Each path, and whether it is there before the patch. Raises `ValueError` for what is not a patch."""
    try:
        parsed = PatchSet.from_string(terminated(patch))
    except UnidiffParseError as error:
        raise ValueError(str(error).strip()) from None
    found: dict[str, bool] = {}
    for file in parsed:
        for name, existed in [(file.source_file, True), (file.target_file, False)]:
            if name != "/dev/null":
                found.setdefault(_path(name), existed)
    if not found:
        raise ValueError("it changes no file")
    return found


def bare(patch: str) -> str:
    """Without what git only notes for the reader: blob ids, and the function that a hunk is in."""
    return re.sub(r"^(?:index \w+\.\..*\n|(@@ [-+\d, ]+ @@).*)", r"\1", patch, flags=re.MULTILINE)


def terminated(patch: str) -> str:
    """Git calls a patch corrupt if it has lost its last newline."""
    return patch if patch.endswith("\n") else f"{patch}\n"


def _path(name: str) -> str:
    if name.startswith('"'):  # as git writes an unusual name: its bytes, escaped
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1").decode()
    path = PurePosixPath(name.partition("/")[2].rstrip("\r"))
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} is not a file of the repository")
    return str(path)
