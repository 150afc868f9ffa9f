"""Set up, protect and test a project: a folder of code and tests in a sandbox, which an agent edits."""

from dataclasses import dataclass
from typing import Literal, Protocol, Self

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironment, SandboxUnavailableError

from vmsweep.contracts.workspace import Workspace, setting_up
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.sandbox import commands

SCRATCH = "/tmp/scratch"
FILE_SECONDS = 60

WhichTests = Literal["test", "original_test"]
"""This names the column whose tests are used: the split's own tests, or the benchmark's original ones."""


class Project(Protocol):
    """A benchmark implements this protocol to say how one of its rows is set up, solved and tested."""

    @property
    def folder(self) -> str: ...

    @property
    def git_dir(self) -> str:
        """Return the git directory that holds the baseline of the agent's diff."""

    def protected(self, hidden: bool) -> list[str]:
        """Return the paths of the protected files, relative to `folder`, whether or not they exist.

        If `hidden` is true, the paths that would reveal something about the hidden tests are left out.
        """

    def harm(self, path: str, before: bytes | None, after: bytes | None) -> str | None:
        """Describe how a change to a protected file tampers with it, or return None if the change is harmless.

        A `before` or `after` of None means that the file does not exist.
        """

    def carries_over(self, path: str, before: bytes | None, after: bytes | None) -> bool:
        """Tell whether a change to a protected file is part of the agent's fix, and so must never be undone."""

    async def set_up(self, box: Workspace, tests: WhichTests | None, for_agent: bool) -> None:
        """Put the project into a fresh sandbox, with the given tests or none. Raise `SetupFailed` on failure."""

    async def solve(self, box: Workspace) -> None:
        """Put the known solution in place. Raise `SetupFailed` on failure."""

    async def run_tests(self, box: Workspace, tests: WhichTests, diff: str) -> RunEvidence: ...


@dataclass
class ProtectedFiles:
    """This holds the protected files as set-up left them. The copy is on the worker, out of the agent's reach."""

    project: Project
    contents: dict[str, bytes | None]
    modes: dict[str, str]

    @classmethod
    async def take(cls, box: Workspace, project: Project, hidden: bool) -> Self:
        """Read the contents and modes of the project's protected files from the sandbox."""
        folder = project.folder
        paths = project.protected(hidden)
        contents = {path: await read(box, f"{folder}/{path}") for path in paths}
        return cls(project, contents, await stat(box, folder, "%a", paths))

    async def differing(self, box: Workspace) -> dict[str, bytes | None]:
        """Return the present contents of each protected file that has changed. A missing file gives None."""
        now = {path: await read(box, f"{self.project.folder}/{path}") for path in self.contents}
        return {path: content for path, content in now.items() if content != self.contents[path]}

    def carried_over(self, differing: dict[str, bytes | None]) -> set[str]:
        """Return the paths of the changed files that are part of the agent's fix."""
        return {path for path, now in differing.items() if self.project.carries_over(path, self.contents[path], now)}

    async def _to_restore(self, box: Workspace) -> list[str]:
        differing = await self.differing(box)
        return sorted(differing.keys() - self.carried_over(differing))

    async def restore(self, box: Workspace) -> None:
        """Put the changed files back. Raise `OSError` if the agent has made that impossible."""
        for path in await self._to_restore(box):
            target = f"{self.project.folder}/{path}"
            await commands.run_with_timeout(box, ["rm", "-rf", target], FILE_SECONDS)
            if (content := self.contents[path]) is not None:
                await box.write_file(target, content)
                await commands.run_with_timeout(box, ["chmod", self.modes.get(path, "644"), target], FILE_SECONDS)
        if left := await self._to_restore(box):
            raise OSError(f"{left[0]} cannot be put back")


async def read(box: SandboxEnvironment, path: str) -> bytes | None:
    """Return a file's contents, or None if it cannot be read. A file that is too large gives a placeholder."""
    try:
        return await box.read_file(path, text=False)
    except OutputLimitExceededError:
        return b"\0 too large to read"
    except OSError:
        return None


async def stat(box: Workspace, folder: str, form: str, paths: list[str]) -> dict[str, str]:
    """Return what `stat -c FORM` prints for each of the paths that exists in the folder."""
    run = await commands.run_with_timeout(
        box, ["stat", "-c", f"{form}|%n", *(f"{folder}/{path}" for path in paths)], FILE_SECONDS
    )
    found = {}
    for line in run.output.splitlines():
        value, _, full_path = line.partition("|")
        found[full_path] = value
    return {path: found[f"{folder}/{path}"] for path in paths if f"{folder}/{path}" in found}


async def run_grade_job_tests(box: Workspace, project: Project, tests: WhichTests, diff: str) -> RunEvidence:
    """Run the tests in a grade job, on the file changes that the job received from its episode."""
    if box.submission is None:
        raise RuntimeError("The episode's file changes did not reach its grade job.")
    return await test_afresh(box, project, tests, box.submission, diff)


async def test_afresh(box: Workspace, project: Project, tests: WhichTests, changes: bytes, diff: str) -> RunEvidence:
    """Run untouched tests on a submission, in a sandbox that nothing has used."""
    with setting_up():
        await project.set_up(box, tests, for_agent=False)
        protected = await ProtectedFiles.take(box, project, hidden=False)
    try:
        await box.apply(changes)
        await protected.restore(box)
        return await project.run_tests(box, tests, diff)
    except (SandboxUnavailableError, OSError) as error:
        return RunEvidence(broke=str(error))
