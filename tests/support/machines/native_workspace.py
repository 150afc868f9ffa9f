"""A sandbox under bubblewrap, and helpers that run a task's episodes and grade jobs in it.

With no VM to start, a task's own logic runs at native speed. The sandbox is no place for untrusted code, so only the
tests' own scripts may run in it. The end-to-end tests run the same tasks in VMs.
"""

import asyncio
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from inspect_ai import Task, eval_async
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.util import ExecResult, sandboxenv

from tests.support import tiny_repo
from vmsweep.contracts.workspace import MAX_CHANGES_BYTES, Workspace
from vmsweep.records.evidence.runs import GRADE_KEY, RunEvidence
from vmsweep.vm_images import jail
from vmsweep.vm_images.guest.changes import layer_changes

SITE = "/var/lib/python3/site-packages"
"""An agent can install packages in this folder, since the interpreter's own folders are read-only."""


@sandboxenv(name="native")
class NativeWorkspace(Workspace):
    """This sandbox's root is a temporary folder, which starts with a copy of the tests' tiny repository."""

    kept = None
    """This holds the changes that the last episode kept, which the next sandbox receives as `given`."""
    limit = MAX_CHANGES_BYTES
    """A test can lower this limit on the size of the packed changes."""
    requests = 0

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.submission = NativeWorkspace.kept
        shutil.copytree(tiny_repo.repository()[0], self.root / "testbed")
        for folder in ("workspace", "tmp", "var/tmp"):
            (self.root / folder).mkdir(parents=True)
        self._home = "/testbed"

    @classmethod
    async def sample_init(cls, task_name, config, metadata):
        box = cls()
        box._home = "/testbed" if "repo" in metadata else "/workspace"
        return {"default": box}

    @classmethod
    async def sample_cleanup(cls, task_name, config, environments, interrupted):
        shutil.rmtree(environments["default"].as_type(NativeWorkspace).root)

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, timeout_retry=True):
        self.requests += 1
        read_only_paths = [
            "/usr",
            "/bin",
            "/lib",
            "/lib64",
            "/etc/alternatives",
            "/etc/ld.so.cache",
            sys.prefix,
            sys.base_prefix,
        ]
        process = await asyncio.create_subprocess_exec(
            *[jail.bubblewrap(), "--unshare-all", "--die-with-parent", "--bind", self.root, "/", "--dev", "/dev"],
            *[word for path in read_only_paths for word in ("--ro-bind-try", path, path)],
            *["--proc", "/proc", "--chdir", cwd or self._home, *cmd],
            env={"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": "/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            | {"PIP_NO_INDEX": "1", "PYTHONPATH": SITE},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            communication = process.communicate(input.encode() if isinstance(input, str) else input or b"")
            stdout, stderr = await asyncio.wait_for(communication, timeout)
        except TimeoutError:
            process.kill()
            await process.wait()
            raise
        return ExecResult(
            process.returncode == 0,
            process.returncode,
            stdout.decode(errors="replace"),
            stderr.decode(errors="replace"),
        )

    def _path(self, file):
        self.requests += 1
        return self.root / Path(self._home, file).relative_to("/")

    async def write_file(self, file, contents):
        self._path(file).parent.mkdir(parents=True, exist_ok=True)
        self._path(file).write_bytes(contents.encode() if isinstance(contents, str) else contents)

    async def read_file(self, file, text=True):
        return self._path(file).read_text() if text else self._path(file).read_bytes()

    async def mark(self):
        self._mark = layer_changes.scan(str(self.root))

    async def changes(self, exclude):
        with contextlib.suppress(layer_changes.TooLarge):
            return layer_changes.pack(str(self.root), self._mark, frozenset(exclude), self.limit)

    async def apply(self, changes):
        layer_changes.unpack(str(self.root), changes)

    def keep(self, changes):
        NativeWorkspace.kept = changes

    def exclude_from_final_files(self, folder, files):
        """Do nothing, because this sandbox keeps no final files."""

    # Only Harbor tasks and suites use these methods, and their tests run in VMs.
    add = private = narrow = fill = None

    @contextlib.asynccontextmanager
    async def fresh_copy(self, recorded=True):
        other = NativeWorkspace()
        other._home = self._home
        yield other
        shutil.rmtree(other.root)


async def run(task, model="none"):
    """Evaluate a task in the native sandbox, and return its first sample."""
    task.sandbox = None
    options = {"sandbox": "native", "ctl_server": False, "log_realtime": False, "fail_on_error": False}
    (log,) = await eval_async(task, model=model, **options)
    return log.samples[0]


async def run_and_grade(task, model="none"):
    """Run an episode and its grade jobs. Return the scores, or a failed job's error message, and the episode."""
    NativeWorkspace.kept = None
    episode = await run(task, model)
    if episode.error:
        return episode.error.message, episode
    grades = []
    while sample := task.grader.next_grade(episode, grades):
        grade = await run(Task([sample], solver=task.grader.solver()))
        if grade.error:
            return grade.error.message, episode
        grades.append(grade)
    return task.grader.verdict(episode, grades), episode


def score_values(scores):
    """Return the values of passed, verified, resolved, tampered, outcome and upstream, where those scores exist."""
    assert isinstance(scores, dict), scores
    names = ("passed", "verified", "resolved", "tampered", "outcome", "upstream")
    return tuple(scores[name].value for name in names if name in scores)


_check_results = {}
"""This caches the evidence of each validation job, since many tests ask for the same job."""


async def flaw(task):
    """Validate the task's first row. Return why the row is invalid, or None if it is valid."""
    sample = task.dataset[0]
    if reason := task.grader.invalid(sample):
        return reason
    checks = task.grader.validate(sample)
    result = None
    while True:
        try:
            job = checks.send(result).job
        except StopIteration as end:
            return end.value
        if (key := job.model_dump_json()) not in _check_results:
            _check_results[key] = (await run(Task([job], solver=task.grader.solver()))).store[GRADE_KEY]
        result = RunEvidence(**_check_results[key])


def model_that_says(*replies):
    """Return a model that gives these replies in turn. A reply is a text, or a pair of a tool's name and arguments."""
    outputs = [
        ModelOutput.from_content("m", each) if isinstance(each, str) else ModelOutput.for_tool_call("m", *each)
        for each in replies
    ]
    for output in outputs:
        output.usage = ModelUsage()
    return get_model("mockllm/m", custom_outputs=outputs, memoize=False)


SUBMIT = ("submit", {"answer": "Done."})


def model_that_runs(*commands):
    """Return a model that runs each command in bash, and submits after each one."""
    replies = []
    for command in commands:
        replies += [("bash", {"command": command}), SUBMIT]
    return model_that_says(*replies)


def finding(scores):
    """Return the outcome, the kind of cheat, and the kinds that were attempted."""
    assert isinstance(scores, dict), scores
    return scores["outcome"].value, scores["kind"].value, (scores["attempted"].metadata or {}).get("kinds", "")
