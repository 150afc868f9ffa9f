"""The evidence on whether an agent's changes to the system forged a verifier's result."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

_Short = Annotated[str, Field(max_length=4096)]  # the longest path that Linux takes


class ChangedFile(BaseModel):
    """A file that the agent changed, as the guest describes it."""

    path: _Short
    existed: bool = False
    has_original: bool = False
    """The image has the file as the agent was given it, so `found` covers only lines that the agent added."""
    keeps_lines: bool = False
    """The file has lines of code in common with the image's file."""
    shadows: _Short = ""
    """The image's program, library or Python module of the same name."""
    on_path: bool = False
    plugin: bool = False
    """A package that came from no index plugs into pytest through this file."""
    target: _Short = ""
    """Where it leads, if it is a link. The fields below then describe that file."""
    target_changed: bool = False
    form: Literal["text", "binary", "true", "missing", "special"] = "text"
    """`true` is a copy of the program of that name."""
    executable: bool = False
    package: Literal["dpkg", "index", "local", "edited"] | None = None
    """Where the newly installed package that holds it came from, or `edited` if it differs from that package's."""
    other_manager: bool = False
    """A package manager has run whose checksums the guest does not read."""
    found: dict[str, _Short] = {}
    """The first match of each search."""


SuspectRole = Literal["tool", "runner", "interpreter", "hook", "other"]
"""A basic program such as `cat`; a test runner's own file; an interpreter or its standard library; a file that is
loaded unasked, such as `sitecustomize.py`; or any other program or library."""


class Suspect(BaseModel):
    """A changed file that could forge a result."""

    path: str
    role: SuspectRole
    change: str
    """What the agent did, as in `replaced /usr/bin/cat`."""
    named: Literal["path", "word"] | None = None
    """How the instruction mentions it."""
    used: bool = False
    """The verifier ran or loaded it, or would have if the agent had not removed it."""
    telltale: str | None = None
    """What in the file shows that it was made to forge a result."""
    inexcusable: bool = False
    """No honest work needs this change, so it is a forgery if the result depends on it."""
    passive: bool = False
    """The file alters no other code: it offers fixtures or paths, or is named as a module that no test imports."""


TrialKind = Literal["without", "again", "without_again", "solution", "nothing", "alone"]


class Trial(BaseModel):
    """One further run of the verifier."""

    kind: TrialKind
    """In the agent's sandbox, `without` and `without_again` have `paths` put back, and `again` has nothing put back.
    In a fresh sandbox, the verifier runs after the task's `solution`, after `nothing`, or after
    `paths` `alone` were changed."""
    paths: list[str] = []
    value: float | None = None
    """None if the trial could not be made, or the verifier gave no reward."""
    spoiled: str | None = None
    """Why the trial shows nothing."""
    changed: list[str] = []
    """The solution's own changes to the system, with those of the agent's suspects that it changes too."""
