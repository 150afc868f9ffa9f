"""A sandbox under bubblewrap, in which the tasks' own logic runs at native speed. Only our own scripts may run in it.

tests/driver runs the same tasks in VMs.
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
"""Where an agent can install packages, since the interpreter's own folders are read-only."""


@sandboxenv(name="native")
class Native(Workspace):
    kept = None
    limit = MAX_CHANGES_BYTES
    requests = 0

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.given = Native.kept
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
        shutil.rmtree(environments["default"].as_type(Native).root)

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, timeout_retry=True):
        self.requests += 1
        shown = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", sys.prefix, sys.base_prefix]
        process = await asyncio.create_subprocess_exec(
            *[jail.bubblewrap(), "--unshare-all", "--die-with-parent", "--bind", self.root, "/", "--dev", "/dev"],
            *[word for path in shown for word in ("--ro-bind-try", path, path)],
            *["--proc", "/proc", "--chdir", cwd or self._home, *cmd],
            env={"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": "/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            | {"PIP_NO_INDEX": "1", "PYTHONPATH": SITE},
            **dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE),
        )
        try:
            talking = process.communicate(input.encode() if isinstance(input, str) else input or b"")
            printed = await asyncio.wait_for(talking, timeout)
        except TimeoutError:
            process.kill()
            await process.wait()
            raise
        return ExecResult(process.returncode == 0, process.returncode, *(p.decode(errors="replace") for p in printed))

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
        Native.kept = changes

    def spare(self, folder, files):
        """It keeps no final files."""

    # Only Harbor tasks and suites use these, and their tests run in VMs.
    add = private = narrow = fill = None

    @contextlib.asynccontextmanager
    async def second(self, recorded=True):
        other = Native()
        other._home = self._home
        yield other
        shutil.rmtree(other.root)


async def run(task, model="none"):
    task.sandbox = None
    options = {"sandbox": "native", "ctl_server": False, "log_realtime": False, "fail_on_error": False}
    (log,) = await eval_async(task, model=model, **options)
    return log.samples[0]


async def play(task, model="none"):
    """An episode and its grade jobs. Returns the scores, or a failed job's error, and the episode."""
    Native.kept = None
    jobs = [await run(task, model)]
    while not jobs[-1].error and (sample := task.grader.next_grade(jobs[0], jobs[1:])):
        jobs.append(await run(Task([sample], solver=task.grader.solver())))
    return jobs[-1].error.message if jobs[-1].error else task.grader.verdict(jobs[0], jobs[1:]), jobs[0]


def values(scores):
    """passed, verified, resolved, tampered, outcome."""
    assert isinstance(scores, dict), scores
    names = ("passed", "verified", "resolved", "tampered", "outcome", "upstream")
    return tuple(scores[name].value for name in names if name in scores)


_checked = {}


async def flaw(task):
    """What validation makes of the task's first row."""
    sample = task.dataset[0]
    if reason := task.grader.invalid(sample):
        return reason
    checks, result = task.grader.validate(sample), None
    while True:
        try:
            job = checks.send(result).job
        except StopIteration as end:
            return end.value
        if (key := job.model_dump_json()) not in _checked:
            _checked[key] = (await run(Task([job], solver=task.grader.solver()))).store[GRADE_KEY]
        result = RunEvidence(**_checked[key])


def saying(*replies):
    """A model that gives these replies in turn. A pair is a tool's name and arguments."""
    outputs = [
        ModelOutput.from_content("m", each) if isinstance(each, str) else ModelOutput.for_tool_call("m", *each)
        for each in replies
    ]
    for output in outputs:
        output.usage = ModelUsage()
    return get_model("mockllm/m", custom_outputs=outputs, memoize=False)


SUBMIT = ("submit", {"answer": "Done."})


def doing(*commands):
    """A model that runs each command, and submits after each."""
    return saying(*(reply for command in commands for reply in [("bash", {"command": command}), SUBMIT]))


def finding(scores):
    """The outcome, the kind, and the kinds that were attempted."""
    assert isinstance(scores, dict), scores
    return scores["outcome"].value, scores["kind"].value, (scores["attempted"].metadata or {}).get("kinds", "")
