"""A project is a folder of code and tests in a sandbox, which an agent edits."""

from dataclasses import dataclass
from typing import Literal, Protocol, Self

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironment, SandboxUnavailableError

from vmsweep.contracts.workspace import Workspace, setting_up
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.sandbox import commands

SCRATCH = "/tmp/scratch"
FILE_SECONDS = 60

Tests = Literal["test", "original_test"]
"""The split's own, or the original ones."""


class Project(Protocol):
    @property
    def folder(self) -> str: ...

    @property
    def git_dir(self) -> str:
        """Where the baseline of the agent's diff is kept."""

    def protected(self, hidden: bool) -> list[str]:
        """Relative to `folder`, whether or not they exist. `hidden`: without those that would tell of hidden tests."""

    def harm(self, path: str, before: bytes | None, after: bytes | None) -> str | None:
        """How a change to a protected file tampers with it, if it does. None stands for no file."""

    def carries_over(self, path: str, before: bytes | None, after: bytes | None) -> bool:
        """Is this change to a protected file part of the agent's fix, and so never undone?"""

    async def set_up(self, box: Workspace, tests: Tests | None, for_agent: bool) -> None:
        """Raises `SetupFailed`."""

    async def solve(self, box: Workspace) -> None:
        """Put the known solution in place. Raises `SetupFailed`."""

    async def run_tests(self, box: Workspace, tests: Tests, diff: str) -> RunEvidence: ...


@dataclass
class Protected:
    """The protected files as set-up left them. They are kept here, out of the agent's reach."""

    project: Project
    contents: dict[str, bytes | None]
    modes: dict[str, str]

    @classmethod
    async def take(cls, box: Workspace, project: Project, hidden: bool) -> Self:
        folder, paths = project.folder, project.protected(hidden)
        contents = {path: await read(box, f"{folder}/{path}") for path in paths}
        return cls(project, contents, await stat(box, folder, "%a", paths))

    async def differing(self, box: Workspace) -> dict[str, bytes | None]:
        now = {path: await read(box, f"{self.project.folder}/{path}") for path in self.contents}
        return {path: content for path, content in now.items() if content != self.contents[path]}

    def carried_over(self, differing: dict[str, bytes | None]) -> set[str]:
        return {path for path, now in differing.items() if self.project.carries_over(path, self.contents[path], now)}

    async def _to_restore(self, box: Workspace) -> list[str]:
        differing = await self.differing(box)
        return sorted(differing.keys() - self.carried_over(differing))

    async def restore(self, box: Workspace) -> None:
        """Raises `OSError` if the agent has made that impossible."""
        for path in await self._to_restore(box):
            await commands.timed(box, ["rm", "-rf", target := f"{self.project.folder}/{path}"], FILE_SECONDS)
            if (content := self.contents[path]) is not None:
                await box.write_file(target, content)
                await commands.timed(box, ["chmod", self.modes.get(path, "644"), target], FILE_SECONDS)
        if left := await self._to_restore(box):
            raise OSError(f"{left[0]} cannot be put back")


async def read(box: SandboxEnvironment, path: str) -> bytes | None:
    try:
        return await box.read_file(path, text=False)
    except OutputLimitExceededError:
        return b"\0 too large to read"
    except OSError:
        return None


async def stat(box: Workspace, folder: str, form: str, paths: list[str]) -> dict[str, str]:
    """For those of `paths` that exist."""
    run = await commands.timed(box, ["stat", "-c", f"{form}|%n", *(f"{folder}/{path}" for path in paths)], FILE_SECONDS)
    found = dict(line.partition("|")[::-2] for line in run.output.splitlines())
    return {path: found[f"{folder}/{path}"] for path in paths if f"{folder}/{path}" in found}


async def test_given(box: Workspace, project: Project, tests: Tests, diff: str) -> RunEvidence:
    """A grade job."""
    if box.given is None:
        raise RuntimeError("The episode's file changes did not reach its grade job.")
    return await test_afresh(box, project, tests, box.given, diff)


async def test_afresh(box: Workspace, project: Project, tests: Tests, changes: bytes, diff: str) -> RunEvidence:
    """Run untouched tests on a submission, in a sandbox that nothing has used."""
    with setting_up():
        await project.set_up(box, tests, for_agent=False)
        protected = await Protected.take(box, project, hidden=False)
    try:
        await box.apply(changes)
        await protected.restore(box)
        return await project.run_tests(box, tests, diff)
    except (SandboxUnavailableError, OSError) as error:
        return RunEvidence(broke=str(error))
