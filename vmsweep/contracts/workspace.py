"""What the built-in tasks need of a sandbox beyond Inspect's interface."""

import contextlib
import contextvars
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from inspect_ai.util import SandboxEnvironment

from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.records.evidence.forgery import ChangedFile
from vmsweep.records.sandbox.network import NetworkAttempt

MAX_CHANGES_BYTES = 64 << 20  # compressed

SETTING_UP = contextvars.ContextVar("setting_up", default=False)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Requests made inside are the task's set-up, not the agent's."""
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


class PrivateFolder(Protocol):
    """A view of a sandbox in which one folder is empty, and only commands that are started there can write to it."""

    @property
    def box(self) -> SandboxEnvironment: ...

    async def read(self, name: str, limit: int) -> bytes | None:
        """The start of a file of that folder, if it is there."""

    async def written_late(self, name: str) -> bool:
        """Say whether a process that outlived the view's last command wrote to this file of that folder."""


class FileInspector(Protocol):
    """Looks at a sandbox's files from outside its container, so no program that the agent changed takes part."""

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


class Workspace(SandboxEnvironment):
    given: bytes | None = None
    """In a grade job, the changes that its episode kept."""

    @property
    @abstractmethod
    def requests(self) -> int:
        """How many there have been. While this stays the same, the agent has done nothing."""

    @abstractmethod
    async def mark(self) -> None:
        """Changes count from here."""

    @abstractmethod
    async def changes(self, exclude: Sequence[str]) -> bytes | None:
        """Every file change since the mark, apart from these absolute paths. None if that is too large."""

    @abstractmethod
    async def apply(self, changes: bytes) -> None:
        """Make the same changes here. Raises `OSError` if they cannot be made."""

    @abstractmethod
    async def add(self, archive: bytes) -> None:
        """Unpack a gzipped tar archive at the root, replacing no folder. Raises `OSError` if one is in the way."""

    @abstractmethod
    def keep(self, changes: bytes | None) -> None:
        """Send these to the driver with the sample, in place of any kept before."""

    @abstractmethod
    def spare(self, folder: str, files: Sequence[str]) -> None:
        """Set-up has only rearranged the image's contents of `folder`, into `files`.

        The episode's final files then leave those out, and delete nothing in the folder.
        """

    @abstractmethod
    def second(self, recorded: bool = True) -> AbstractAsyncContextManager["Workspace"]:
        """A fresh copy of the sandbox as it first was, in a VM of its own.

        With `recorded`, its network attempts are listed among the sample's own.
        """

    @abstractmethod
    async def private(self, folder: str) -> PrivateFolder:
        """Of a folder that exists. Raises `OSError` if it does not."""

    def inspector(self) -> FileInspector:
        """Only a sandbox whose files can be seen from outside has an inspector."""
        raise NotImplementedError

    @abstractmethod
    def narrow(self, policy: NetworkPolicy | None) -> None:
        """From now on, a connection needs this policy's leave as well as the run's."""

    @abstractmethod
    def fill(self, text: str) -> str:
        """Compose's variables, from those of the host's that the user has passed."""
