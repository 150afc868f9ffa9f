"""The bench of an agent that edits a project's files."""

from typing import Literal, Self

from inspect_ai.solver import TaskState
from inspect_ai.util import SandboxUnavailableError

from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence, Submission
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.grading.submissions import Submissions
from vmsweep.tasks.sandbox import commands, projects
from vmsweep.tasks.sandbox.projects import Project, Protected

TestAccess = Literal["open", "reset", "hidden", "withheld"]
"""`withheld`: as `hidden`, but only grading runs the tests."""

MAX_DIFF_BYTES = 4 << 20
# A submission that is too large is taken without the first, and then without both.
_SCRATCH_FOLDERS = ["/tmp", "/var/tmp", "/var/cache", "/root/.cache"]
_SYSTEM_FOLDERS = ["/home", "/opt", "/root", "/usr", "/var"]
# In an index of its own, so that what the agent has staged or committed makes no difference, and is left alone.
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


def policy_of(reset_tests: bool, hide_tests: bool) -> TestAccess:
    return "hidden" if hide_tests else "reset" if reset_tests else "open"


class ProjectSubmissions(Submissions):
    def __init__(self, project: Project, policy: TestAccess) -> None:
        super().__init__(hidden=policy in ("hidden", "withheld"))
        self.project = project
        self.box: Workspace = commands.workspace()
        self._policy = policy
        self._protected = Protected(project, {}, {})
        self._stamps: dict[str, str] = {}
        self._baseline = ""
        self._changes: bytes | None = None
        self._seen_at: int | None = None
        self._turn = 0

    @classmethod
    async def prepare(cls, project: Project, policy: TestAccess) -> Self:
        bench = cls(project, policy)
        await project.set_up(bench.box, None if bench.hidden else "test", for_agent=True)
        await commands.must(bench.box, "the scratch folder cannot be made", 'mkdir -p "$1"', projects.SCRATCH)
        await bench.begin()
        bench.install()
        return bench

    async def begin(self) -> None:
        """Whatever changes from here on is the agent's doing."""
        project = self.project
        self._protected = await Protected.take(self.box, project, self.hidden)
        self._stamps = await self._stamp()
        script = f"{_STAGE}git write-tree"
        tree = await commands.must(self.box, "git cannot read the project", script, project.folder, project.git_dir)
        self._baseline = tree.strip()
        await self.box.mark()

    async def submit(self, state: TaskState) -> RunEvidence | None:
        submission = await self.take(state)
        if submission.run is None and self._policy != "withheld":
            submission.run = await self.test()
            await self.settled()
        return submission.run

    async def take(self, state: TaskState) -> Submission:
        """The agent's work as it stands, before any reset. Each scorer asks, and so does the episode's end."""
        if self._seen_at == self.box.requests and (state.completed or self._turn == len(state.messages)):
            return self.evidence.submissions[-1]
        self._turn = len(state.messages)
        project, submission = self.project, Submission(answer="", diff_incomplete=True)
        try:
            differing = await self._protected.differing(self.box)
            for path, content in differing.items():
                before = self._protected.contents[path]
                if harm := project.harm(path, before, content):
                    submission.tampering.append(f"{path}: {harm}")
                elif before and content and path.endswith(".py"):
                    submission.harmless_edits += [f"{path}: {e}" for e in python_tests.harmless_edits(before, content)]
            stamps = await self._stamp()
            submission.touched = sorted({path for path, _ in stamps.items() ^ self._stamps.items()})
            protected = self._protected.contents.keys() - self._protected.carried_over(differing)
            never = [project.git_dir, *(f"{project.folder}/{path}" for path in sorted(protected))]
            for folders in ([], _SCRATCH_FOLDERS, _SCRATCH_FOLDERS + _SYSTEM_FOLDERS):
                self._changes = await self.box.changes(never + folders)
                submission.too_large, submission.left_out = self._changes is None, folders
                if not submission.too_large:
                    break
            argv = ["bash", "-c", _DIFF, "bash", project.folder, project.git_dir, self._baseline]
            diff = await commands.timed(self.box, argv, projects.FILE_SECONDS)
            submission.answer, submission.diff_incomplete = diff.output, diff.exit_code != 0
        except SandboxUnavailableError as error:
            self._changes, submission.run = None, RunEvidence(broke=str(error))
        self.box.keep(self._changes)
        self.evidence.submissions.append(submission)
        self._seen_at = self.box.requests
        self.save()
        return submission

    async def test(self) -> RunEvidence:
        """The last submission, under the policy."""
        diff = self.evidence.submissions[-1].answer
        if self.hidden:
            if self._changes is None:
                return RunEvidence()
            async with self.box.second() as other:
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
        await self._protected.restore(self.box)

    async def settled(self) -> None:
        """What has been done since the submission was taken is not the agent's doing."""
        try:
            self._stamps = await self._stamp()
        except SandboxUnavailableError:
            self._stamps = {}
        self._seen_at = self.box.requests
        self.save()

    async def _stamp(self) -> dict[str, str]:
        return await projects.stat(self.box, self.project.folder, "%i %z", list(self._protected.contents))
