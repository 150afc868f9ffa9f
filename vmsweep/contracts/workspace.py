"""Define what the built-in tasks need from a sandbox beyond Inspect's interface. The `vm` sandbox implements it."""

import contextlib
import contextvars
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from inspect_ai.util import SandboxEnvironment

from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.records.evidence.forgery import ChangedFile
from vmsweep.records.sandbox.network import NetworkAttempt

MAX_CHANGES_BYTES = 64 << 20  # An episode's file changes may be this large once they are compressed.

SETTING_UP = contextvars.ContextVar("setting_up", default=False)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Count the sandbox requests inside the block as the task's set-up, and not as the agent's work."""
    token = SETTING_UP.set(True)
    try:
        yield
    finally:
        SETTING_UP.reset(token)


WATCHED = contextvars.ContextVar[list[NetworkAttempt] | None]("watched", default=None)


@contextlib.contextmanager
def watching_network() -> Iterator[list[NetworkAttempt]]:
    """Collect the network attempts of the commands that are run inside.

    The task then decides by itself whether a blocked attempt spoils its result, and the sandbox does not.
    """
    attempts: list[NetworkAttempt] = []
    token = WATCHED.set(attempts)
    try:
        yield attempts
    finally:
        WATCHED.reset(token)


DRAW_TOKEN = contextvars.ContextVar[Callable[[int], str]]("draw_token", default=secrets.token_hex)


def draw_token(size: int) -> str:
    """Return this many random bytes in hexadecimal, for a command that the task runs during an episode.

    Branches that share one run of their prefix get the same tokens within it, and fresh ones after it.
    """
    return DRAW_TOKEN.get()(size)


class PrivateFolder(Protocol):
    """In this view of a sandbox, one folder starts empty, and only commands started in the view can write to it."""

    @property
    def box(self) -> SandboxEnvironment: ...

    async def read(self, name: str, limit: int) -> bytes | None:
        """Return up to `limit` bytes from the start of a file in the private folder, or None if it is not there."""

    async def written_late(self, name: str) -> bool:
        """Say whether a process that outlived the view's last command wrote to this file of that folder."""


class FileInspector(Protocol):
    """An inspector works on a sandbox's files from outside its container, so it runs no program of the agent's."""

    async def survey(self, system: str, names: str, searches: Mapping[str, str]) -> list[ChangedFile] | None:
        """Describe the files changed since the mark that replace one matching `system`, shadow one, or match `names`.

        `searches` are patterns to look for in the lines that a file has gained. Returns None if there are too many.
        """

    async def watch(self, paths: Sequence[str]) -> None:
        """Begin to note which of these files are run or read."""

    async def watched(self) -> set[str]:
        """End the watch, and return the files that were run or read."""

    async def copy(self, paths: Sequence[str]) -> bytes | None:
        """Pack these files, or their absence, for `Workspace.apply`. Returns None if they are too large."""

    async def digests(self, paths: Sequence[str]) -> list[str]:
        """Return a text for each path that changes with the file's contents and mode."""

    async def collect(self, source: str, exclude: Sequence[str], limit: int) -> bytes | None:
        """Pack a file or folder for `deliver`, less the names that match `exclude` as they would for `tar`.

        Returns no bytes if there is nothing at `source`, and None if the archive would be larger than `limit`.
        Raises `OSError` if the files cannot be read.
        """

    async def deliver(self, archive: bytes, target: str, protected: Sequence[str]) -> None:
        """Replace what is at `target` with collected files, which can neither write nor link to anything outside it.

        Raises `OSError` if that fails, or if it would change one of the `protected` folders.
        """

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Pause every process of the container while the block runs."""


class PipedCommand(Protocol):
    """This is a running command, whose standard input and output are open."""

    async def send(self, data: bytes) -> None:
        """Write to the command's input. Raises `ConnectionError` if the command does not take it."""

    async def receive(self) -> bytes:
        """Wait for more output. At its end, raises `EOFError` with the end of the command's standard error."""


class Workspace(SandboxEnvironment):
    """A workspace is a sandbox that can also capture its file changes, and replay them in a fresh copy of itself."""

    submission: bytes | None = None
    """In a grade job, this holds the file changes that the episode kept."""

    @property
    @abstractmethod
    def requests(self) -> int:
        """Return how many requests the sandbox has had. While the number stays the same, the agent has done nothing."""

    def clock(self) -> float:
        """Read a monotonic clock that stands still while the sandbox is paused. Measure its timeouts by this."""
        return time.monotonic()

    @abstractmethod
    async def mark(self) -> None:
        """Remember the present state of the files, so that `changes` is measured from it."""

    @abstractmethod
    async def changes(self, exclude: Sequence[str]) -> bytes | None:
        """Pack every file change since the mark, except at these absolute paths. Return None if that is too large."""

    @abstractmethod
    async def apply(self, changes: bytes) -> None:
        """Replay packed changes in this sandbox. Raise `OSError` if they cannot be made."""

    @abstractmethod
    async def add(self, archive: bytes) -> None:
        """Unpack a gzipped tar archive at the root, replacing no folder. Raises `OSError` if one is in the way."""

    @abstractmethod
    def keep(self, changes: bytes | None) -> None:
        """Have these changes sent to the driver with the sample, in place of any that were kept before."""

    @abstractmethod
    def exclude_from_final_files(self, folder: str, files: Sequence[str]) -> None:
        """Declare that the set-up made `files` only by rearranging what the image has in `folder`.

        The episode's final files then leave those out, and delete nothing in the folder.
        """

    @abstractmethod
    def fresh_copy(self, recorded: bool = True, second: str | None = None) -> AbstractAsyncContextManager["Workspace"]:
        """Start a fresh copy of the sandbox as it first was, in a VM of its own.

        With `recorded`, its network attempts are listed among the sample's own. With `second`, the VM runs the
        services that the task's `Composition` gives under that name instead, and none of the sample's.
        """

    def service(self, name: str) -> "Workspace | None":
        """Return another service of the same VM, or None if the VM has no such service running."""
        return None

    @abstractmethod
    async def private(self, folder: str) -> PrivateFolder:
        """Return a view of the sandbox in which `folder` is private. Raise `OSError` if the folder does not exist."""

    def inspector(self) -> FileInspector:
        """Return the sandbox's file inspector. Only a sandbox whose files can be seen from outside has one."""
        raise NotImplementedError

    def piped(self, argv: Sequence[str], user: str | None = None) -> AbstractAsyncContextManager[PipedCommand]:
        """Start a command to talk to, and end it with all that it started when the block ends."""
        raise NotImplementedError

    @abstractmethod
    def narrow(self, policy: NetworkPolicy | None) -> None:
        """Allow later connections only if this policy allows them as well as the run's policy."""

    @abstractmethod
    def fill(self, text: str) -> str:
        """Fill in the Compose variables of a text, from the host's variables that the user has passed."""
