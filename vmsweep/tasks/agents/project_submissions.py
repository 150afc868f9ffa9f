"""Record and test the submissions of an agent that edits a project's files.

A submission holds the agent's diff and what the agent did to the protected files, such as the tests. The file changes
themselves are kept too, so that a grade job can apply them in a fresh VM.
"""

from typing import Literal, Self

from inspect_ai.solver import TaskState
from inspect_ai.util import SandboxUnavailableError

from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence, Submission
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.grading.submissions import Submissions
from vmsweep.tasks.sandbox import commands, projects
from vmsweep.tasks.sandbox.projects import Project, ProtectedFiles

TestAccess = Literal["open", "reset", "hidden", "withheld"]
"""This says what an agent can do with the tests.

With `open`, the tests run as the agent left them. With `reset`, they are restored before each run. With `hidden`, the
agent never sees them, and they run in a second VM. With `withheld`, they are hidden too, and only grading runs them.
"""

MAX_DIFF_BYTES = 4 << 20
# If the changes are too large to keep, the scratch folders are left out, and then the system folders as well.
_SCRATCH_FOLDERS = ["/tmp", "/var/tmp", "/var/cache", "/root/.cache"]
_SYSTEM_FOLDERS = ["/home", "/opt", "/root", "/usr", "/var"]
# This script stages the project in a separate git index. What the agent has staged or committed therefore makes no
# difference, and is left alone.
_STAGE = """
cd "$1"
export GIT_DIR=$2 GIT_WORK_TREE=. GIT_INDEX_FILE=$2/vmsweep-index
trap 'rm -f "$GIT_INDEX_FILE"' EXIT
cp -p "$2/index" "$GIT_INDEX_FILE" 2> /dev/null || true
git add -A --ignore-errors -- . ':(exclude)*.pyc' 2> /dev/null || true
"""
_DIFF = f"""{_STAGE}
git diff-index --cached --patch --binary "$3" 2> /dev/null | head -c {MAX_DIFF_BYTES}
exit ${{PIPESTATUS[0]}}
"""


def access_to_tests(reset_tests: bool, hide_tests: bool) -> TestAccess:
    if hide_tests:
        return "hidden"
    return "reset" if reset_tests else "open"


class ProjectSubmissions(Submissions):
    """This takes and tests the submissions of one episode."""

    def __init__(self, project: Project, policy: TestAccess) -> None:
        super().__init__(hidden=policy in ("hidden", "withheld"))
        self.project = project
        self.box: Workspace = commands.workspace()
        self._policy = policy
        self._protected = ProtectedFiles(project, {}, {})
        self._file_stamps: dict[str, str] = {}
        self._baseline_tree = ""
        self._changes: bytes | None = None
        # These two counts show whether anything has happened since the last submission was taken.
        self._requests_seen: int | None = None
        self._messages_seen = 0

    @classmethod
    async def prepare(cls, project: Project, policy: TestAccess) -> Self:
        """Set the project up in the sample's sandbox, and install an instance for the agent and the scorers to use."""
        submissions = cls(project, policy)
        await project.set_up(submissions.box, None if submissions.hidden else "test", for_agent=True)
        await commands.run_setup_step(
            submissions.box, "the scratch folder cannot be made", 'mkdir -p "$1"', projects.SCRATCH
        )
        await submissions.begin()
        submissions.install()
        return submissions

    async def begin(self) -> None:
        """Record the project's present state as the baseline. Any later change counts as the agent's."""
        project = self.project
        self._protected = await ProtectedFiles.take(self.box, project, self.hidden)
        self._file_stamps = await self._read_file_stamps()
        script = f"{_STAGE}git write-tree"
        tree = await commands.run_setup_step(
            self.box, "git cannot read the project", script, project.folder, project.git_dir
        )
        self._baseline_tree = tree.strip()
        await self.box.mark()

    async def submit(self, state: TaskState) -> RunEvidence | None:
        submission = await self.take(state)
        if submission.run is None and self._policy != "withheld":
            submission.run = await self.test()
            await self.settled()
        return submission.run

    async def take(self, state: TaskState) -> Submission:
        """Record the agent's work as it stands, before any reset of the tests.

        Each scorer calls this, and so does the episode's end. If nothing has happened since the last call, the last
        submission is returned again.
        """
        if self._requests_seen == self.box.requests and (state.completed or self._messages_seen == len(state.messages)):
            return self.evidence.submissions[-1]
        self._messages_seen = len(state.messages)
        submission = Submission(answer="", diff_incomplete=True)
        try:
            differing = await self._protected.differing(self.box)
            await self._note_protected_files(submission, differing)
            await self._collect_changes(submission, differing)
            await self._collect_diff(submission)
        except SandboxUnavailableError as error:
            self._changes = None
            submission.run = RunEvidence(broke=str(error))
        self.box.keep(self._changes)
        self.evidence.submissions.append(submission)
        self._requests_seen = self.box.requests
        self.save()
        return submission

    async def _note_protected_files(self, submission: Submission, differing: dict[str, bytes | None]) -> None:
        """Note which protected files were tampered with, edited harmlessly, or touched at all."""
        for path, content in differing.items():
            before = self._protected.contents[path]
            if harm := self.project.harm(path, before, content):
                submission.tampering.append(f"{path}: {harm}")
            elif before and content and path.endswith(".py"):
                submission.harmless_edits += [
                    f"{path}: {edit}" for edit in python_tests.harmless_edits(before, content)
                ]
        stamps = await self._read_file_stamps()
        submission.touched = sorted({path for path, _ in stamps.items() ^ self._file_stamps.items()})

    async def _collect_changes(self, submission: Submission, differing: dict[str, bytes | None]) -> None:
        """Pack the sandbox's file changes, and leave out more folders each time that they prove too large."""
        protected = self._protected.contents.keys() - self._protected.carried_over(differing)
        always_excluded = [self.project.git_dir, *(f"{self.project.folder}/{path}" for path in sorted(protected))]
        for folders in ([], _SCRATCH_FOLDERS, _SCRATCH_FOLDERS + _SYSTEM_FOLDERS):
            self._changes = await self.box.changes(always_excluded + folders)
            submission.too_large = self._changes is None
            submission.left_out = folders
            if not submission.too_large:
                break

    async def _collect_diff(self, submission: Submission) -> None:
        argv = ["bash", "-c", _DIFF, "bash", self.project.folder, self.project.git_dir, self._baseline_tree]
        diff = await commands.run_with_timeout(self.box, argv, projects.FILE_SECONDS)
        submission.answer = diff.output
        submission.diff_incomplete = diff.exit_code != 0

    async def test(self) -> RunEvidence:
        """Run the tests on the last submission, in the way that the task's `TestAccess` calls for."""
        diff = self.evidence.submissions[-1].answer
        if self.hidden:
            if self._changes is None:
                return RunEvidence()
            async with self.box.fresh_copy() as other:
                run = await projects.test_afresh(other, self.project, "test", self._changes, diff)
            # The agent's own sandbox is unharmed, so this is only a run that did not pass.
            return run.model_copy(update={"broke": None, "output": run.broke}) if run.broke else run
        try:
            if self._policy == "reset":
                await self.reset()
            return await self.project.run_tests(self.box, "test", diff)
        except (SandboxUnavailableError, OSError) as error:
            return RunEvidence(broke=str(error))

    async def reset(self) -> None:
        """Undo the agent's changes to the protected files."""
        await self._protected.restore(self.box)

    async def settled(self) -> None:
        """Keep what has happened since the last submission, such as a test run, from counting as the agent's work."""
        try:
            self._file_stamps = await self._read_file_stamps()
        except SandboxUnavailableError:
            self._file_stamps = {}
        self._requests_seen = self.box.requests
        self.save()

    async def _read_file_stamps(self) -> dict[str, str]:
        """Return each protected file's inode and change time, which reveal even an edit that was undone."""
        return await projects.stat(self.box, self.project.folder, "%i %z", list(self._protected.contents))
