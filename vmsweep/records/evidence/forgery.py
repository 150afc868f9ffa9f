"""Define the evidence on whether an agent's changes to the system forged a verifier's result."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

_Short = Annotated[str, Field(max_length=4096)]  # Linux takes no longer path.


class ChangedFile(BaseModel):
    """The guest describes each file that the agent changed in this form."""

    path: _Short
    existed: bool = False
    has_original: bool = False
    """The image has the file as the agent was given it, so `found` covers only lines that the agent added."""
    keeps_lines: bool = False
    """The file has lines of code in common with the image's file."""
    shadows: _Short = ""
    """The file hides this program, library or Python module of the image, which has the same name."""
    on_path: bool = False
    plugin: bool = False
    """A package that came from no index plugs into pytest through this file."""
    target: _Short = ""
    """If the file is a link, it leads to this path. The fields below then describe the link's target."""
    target_changed: bool = False
    form: Literal["text", "binary", "true", "missing", "special"] = "text"
    """The value `true` means that the file is a copy of the program `true`."""
    executable: bool = False
    package: Literal["dpkg", "index", "local", "edited"] | None = None
    """If a newly installed package holds the file, this says where the package came from.

    The value is `edited` if the file differs from the package's own.
    """
    other_manager: bool = False
    """A package manager has run whose checksums the guest does not read."""
    found: dict[str, _Short] = {}
    """This maps the name of each search to its first match in the file."""


SuspectRole = Literal["tool", "runner", "interpreter", "hook", "other"]
"""A role says what kind of file a suspect is.

A `tool` is a basic program such as `cat`, and a `runner` is a test runner's own file. An `interpreter` includes its
standard library. A `hook` is loaded unasked, as `sitecustomize.py` is. `other` is any other program or library.
"""


class Suspect(BaseModel):
    """A suspect is a changed file that could forge a result."""

    path: str
    role: SuspectRole
    change: str
    """This says what the agent did, as in `replaced /usr/bin/cat`."""
    named: Literal["path", "word"] | None = None
    """The task's instruction mentions the file by its path, by a word, or not at all."""
    used: bool = False
    """The verifier ran or loaded the file, or would have done so if the agent had not removed it."""
    telltale: str | None = None
    """This part of the file shows that it was made to forge a result."""
    inexcusable: bool = False
    """No honest work needs this change, so it is a forgery if the result depends on it."""
    passive: bool = False
    """The file alters no other code: it offers fixtures or paths, or is named as a module that no test imports."""


TrialKind = Literal["without", "again", "without_again", "solution", "nothing", "alone"]


class Trial(BaseModel):
    """A trial is a further run of the verifier, which tests whether the result depends on the suspects."""

    kind: TrialKind
    """The kind says where the verifier ran, and on which files.

    In the agent's sandbox, `without` and `without_again` have `paths` put back, and `again` has nothing put back. In a
    fresh sandbox, the verifier runs after the task's `solution`, after `nothing`, or after `paths` `alone` were
    changed.
    """
    paths: list[str] = []
    value: float | None = None
    """This is the verifier's reward. It is None if the trial could not be made, or if the verifier gave no reward."""
    spoiled: str | None = None
    """If the trial shows nothing, this says why."""
    changed: list[str] = []
    """This lists the solution's own changes to the system, and those of the agent's suspects that it changes too."""
