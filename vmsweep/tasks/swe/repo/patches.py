"""Read and tidy patches in git's format."""

import codecs
import re
from pathlib import PurePosixPath

from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet


def touched_files(patch: str) -> dict[str, bool]:
    """Map each path that a patch touches to whether the file exists before the patch.

    Raise `ValueError` if the text is not a patch.
    """
    try:
        parsed = PatchSet.from_string(with_final_newline(patch))
    except UnidiffParseError as error:
        raise ValueError(str(error).strip()) from None
    found: dict[str, bool] = {}
    for file in parsed:
        for name, existed in [(file.source_file, True), (file.target_file, False)]:
            if name != "/dev/null":
                found.setdefault(_repository_path(name), existed)
    if not found:
        raise ValueError("it changes no file")
    return found


def normalized(patch: str) -> str:
    """Remove what git writes only for the reader: blob ids, and the name of the function that a hunk is in."""
    return re.sub(r"^(?:index \w+\.\..*\n|(@@ [-+\d, ]+ @@).*)", r"\1", patch, flags=re.MULTILINE)


def with_final_newline(patch: str) -> str:
    """Restore a patch's last newline, without which git calls the patch corrupt."""
    return patch if patch.endswith("\n") else f"{patch}\n"


def _repository_path(name: str) -> str:
    """Turn a name in a patch's header, such as `a/src/x.py`, into a path relative to the repository."""
    if name.startswith('"'):  # Git puts an unusual name in quotes, and escapes its bytes.
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1").decode()
    path = PurePosixPath(name.partition("/")[2].rstrip("\r"))
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} is not a file of the repository")
    return str(path)
