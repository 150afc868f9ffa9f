"""A local folder whose sweep runs on a cluster, or is kept in a bucket."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vmsweep.common import atomic
from vmsweep.common.errors import InputError

FILE = "remote.json"


class Outcome(BaseModel):
    """How a driver ended."""

    cells: list[dict[str, Any]] = []
    labels: list[str] = []
    stopped: list[str] = []
    rows: list[dict[str, Any]] | None = None
    """Of `vmsweep validate`."""
    scores: dict[str, Any] | None = None
    """Of `vmsweep score --scorer`."""
    unkept: str | None = None
    """Why the bucket lacks some of it."""
    error: str | None = None
    """Bad input or set-up."""
    about: str | None = None
    crash: str | None = None
    """The end of its output, if it ended without a word."""

    @property
    def reasons(self) -> list[str]:
        crash = None if self.crash is None else f"The driver ended unexpectedly.\n{self.crash}".strip()
        return [*self.stopped, *filter(None, [crash, self.unkept])]


class RunPointer(BaseModel):
    cluster: str
    identity: str
    run: str
    request: str
    """A hash of what was asked."""
    bucket: str | None = None
    pending: bool = False
    """The head may have more than this folder does. Otherwise this folder has at least all that the head has."""
    outcome: Outcome | None = None

    def save(self, folder: Path) -> None:
        atomic.write_json(folder / FILE, self.model_dump())


def read(folder: Path) -> RunPointer | None:
    try:
        return RunPointer.model_validate(json.loads((folder / FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValidationError, ValueError):
        raise InputError(f"{folder / FILE} is damaged. If the sweep is not running on a cluster, remove it.") from None


def locate(given: Path) -> tuple[Path, str | None]:
    """The local folder, and the bucket's address if that is what was given. A path has lost one of its slashes."""
    if not (scheme := re.match(r"([A-Za-z][A-Za-z0-9]+):(/|$)", str(given))) or given.exists():
        return given, None
    if scheme[1].lower() != "s3":
        raise InputError(f"A sweep cannot be kept at {scheme[1]}://. Give a folder, or s3://BUCKET/PREFIX.", "out")
    bucket, *prefix = given.parts[1:] or [""]
    plain = all(re.fullmatch(r"\w[\w.=+,@ -]{0,254}", part) for part in prefix)
    if not (re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", bucket) and prefix and plain):
        written = "/".join(["s3:/", *given.parts[1:]])
        raise InputError(f"{written} is not of the form s3://BUCKET/PREFIX, with letters, digits and ._=+,@-", "out")
    return Path("runs", "s3", bucket, *prefix), "/".join(["s3:/", bucket, *prefix])


class Detached(Exception):
    """The user has left a sweep running on its cluster."""

    def __init__(self, folder: Path, was_asked: bool = False) -> None:
        self.was_asked = was_asked
        """The user asked for this with `--detach`, as opposed to pressing Ctrl-C."""
        path = shlex.quote(str(folder))
        super().__init__(
            "The sweep goes on, on its cluster.\n"
            f"  To look:  vmsweep status {path}\n  To watch: vmsweep attach {path}\n  To stop:  vmsweep cancel {path}"
        )
