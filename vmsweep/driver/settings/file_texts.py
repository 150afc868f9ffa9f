"""Replace `@FILE`, as a parameter's value, by the file's text."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.user_input import size_guard, yaml_files
from vmsweep.tasks import catalog

_LIKE_A_FILE = re.compile(r"(\.{0,2}|~)/\S+|\S+\.[A-Za-z]\w{0,7}")


class FileTexts:
    """This reader loads the files that one sweep's values name, and bounds their total size."""

    def __init__(self) -> None:
        self._size_guard = size_guard.SizeGuard("The sweep", "@FILE values")

    def filled(self, given: Mapping[str, Any], tasks: Sequence[str] = ()) -> dict[str, Any]:
        """Return the parameters with each `@FILE` replaced by the file's text.

        `given` maps names to values, or to lists of values. `tasks` are the references of the tasks that take them.
        """
        # Only these tasks' rules count, since another task's parameter of the same name may rightly take a path.
        prompts = {name for task in tasks for name in catalog.rules_for(task).prompt_parameters}
        found = {}
        for name, value in given.items():
            values = value if type(value) is list else [value]
            texts = [each for each in values if isinstance(each, str)]
            is_prompt = name in prompts
            if is_prompt:
                _refuse_file_names(name, texts)
            expects_files = is_prompt or any(each.startswith("@") and _exists(each[1:]) for each in texts)
            values = [self._text(name, each, expects_files) if isinstance(each, str) else each for each in values]
            found[name] = values if type(value) is list else values[0]
        return found

    def _text(self, name: str, value: str, expects_files: bool) -> str:
        """Return the text of the file that a value names, or else the value. `@@FILE` stands for the text `@FILE`.

        Text such as "@alice, please" or "@@ -1 +1 @@" names no file, and stays as it is. With `expects_files`, any
        single word after the @ is taken for a file's name, so that a misspelt one is refused.
        """
        file = value.lstrip("@")
        if file == value:
            return value
        if not (_exists(file) or _LIKE_A_FILE.fullmatch(file) or (expects_files and re.fullmatch(r"\S+", file))):
            return value
        if value.startswith("@@"):
            return value[1:]
        if not _exists(file):
            raise InputError(
                f"{name} is {value}, but there is no file {file}. For text that begins with @, write @{value}.",
                about=value,
            )
        path = Path(os.path.expanduser(file))
        if path.name == ".env":
            raise InputError(f"{path} is where keys are kept, and a parameter is stored with the sweep.", about=value)
        # The same prompt is the same cell, whichever system saved its file.
        text = yaml_files.read_text(path).replace("\r\n", "\n")
        self._size_guard.add(text)
        return text


def _refuse_file_names(name: str, texts: Sequence[str]) -> None:
    """Refuse a prompt that is the name of a file, since the user has probably forgotten the @."""
    for text in texts:
        if _exists(text) and not text.startswith("@"):
            raise InputError(
                f"{name} is the prompt's text, so the model would be given the name {text}, not what that file "
                f"holds. Write @{text} for the file's text. If the name itself is the prompt, put it in a file too.",
                about=text,
            )


def _exists(file: str) -> bool:
    return "\0" not in file and os.path.isfile(os.path.expanduser(file))
