"""What `vmsweep shell` and the machine that holds its VM tell each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

TerminalSize = tuple[int, int]
"""Rows and columns."""


@dataclass(frozen=True)
class ShellOptions:
    files: bytes | None
    """The episode's final files."""
    argv: list[str]
    """Empty for a shell."""
    size: TerminalSize | None
    """None: the command gets pipes, not a terminal."""
    term: str


class ShellInput(NamedTuple):
    data: bytes
    ended: bool
    size: TerminalSize | None


class ShellOutput(NamedTuple):
    output: list[tuple[int, bytes]]
    """Each piece with its stream: 1 or 2."""
    code: int | None
    """The command's exit status, once it has ended."""
    wants_input: bool


Exchange = Callable[[ShellInput], ShellOutput]
"""Send what the user has typed to the shell, and return what the shell has printed."""
