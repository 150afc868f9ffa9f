"""Run a case's set-up, its command and its checks in its sandbox."""

from collections.abc import AsyncIterator

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    sandbox,
)
from pydantic import BaseModel

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import CheckedResult, RunEvidence
from vmsweep.tasks.agents import shell_tasks
from vmsweep.tasks.grading.forgery import trials
from vmsweep.tasks.sandbox import commands, uploads
from vmsweep.tasks.suite import checks
from vmsweep.tasks.suite.cases import CaseChecks, FileChecks

# A command runs in bash if the image has bash, and otherwise in sh.
_SHELL = ["sh", "-c", 'command -v bash > /dev/null && exec bash -ec "$1"; exec sh -ec "$1"', "sh"]


class SuiteRow(BaseModel):
    """This is the metadata of a case's sample."""

    uploads: list[uploads.Upload]
    texts: dict[str, str]
    """This maps the path of each file that the suite gives as literal text to that text."""
    setup: list[str]
    prompt: str | None
    command: str | None
    agent_seconds: int
    """This time limit applies to the agent, and separately to the command and to each step of set-up."""
    checks: CaseChecks


async def prepare(box: Workspace, row: SuiteRow, runs_in: SandboxEnvironment) -> None:
    """Upload the case's files and run its set-up steps.

    The steps run in `runs_in`, which is the same sandbox as `box`, but may record them in the transcript.
    """
    workdir, owner = await uploads.workdir_and_owner(box)
    if row.uploads or row.texts:
        try:
            await uploads.put(box, row.uploads, row.texts, workdir=workdir, owner=owner)
        except OSError as error:
            raise commands.SetupFailed(
                f"Its files do not fit: {error}. To put a file in a folder, end with /."
            ) from None
    for step in row.setup:
        run = await commands.run_with_timeout(runs_in, [*_SHELL, step], row.agent_seconds)
        if run.exit_code != 0:
            ending = "timed out" if run.timed_out else f"ended with exit status {run.exit_code}"
            raise commands.SetupFailed(f"The set-up {step[:200]!r} {ending}: {shortened(run.output.strip(), 1000)}")
    if row.prompt and row.command:
        await box.mark()


class SuiteChecker(trials.Verifier):
    """This checks a case in which an agent has worked."""

    def __init__(self, row: SuiteRow, answer: str) -> None:
        self.instruction = row.prompt or ""
        self._row = row
        self._answer = answer
        self._has_run = False

    async def examine(self, box: Workspace) -> CheckedResult:
        """Run the case's checks, and find out whether the agent forged their result."""
        if not self._row.command:  # Files are read from outside the container, so no program can forge them.
            return await self.verify(box)
        result = await trials.verify_and_watch(box, self)
        await trials.run_needed_trials(box, self, result)
        return result

    def tests(self) -> str:
        return "\n".join([self._row.command or "", *self._row.texts.values(), trials.text_of(self._row.uploads)])

    async def prepare(self, box: Workspace) -> None:
        await prepare(box, self._row, box)

    async def verify(self, box: Workspace) -> CheckedResult:
        # The transcript shows the run that counts, and not the trials that follow it.
        runs_in = box if self._has_run else sandbox()
        self._has_run = True
        return await check(box, self._row, self._answer, runs_in)


async def check(box: Workspace, row: SuiteRow, answer: str, runs_in: SandboxEnvironment) -> CheckedResult:
    """Run the case's command in `runs_in`, if it has one, and apply all its checks.

    In a case with no command, the checks on `output` apply to the agent's answer.
    """
    expected = row.checks
    run = None
    failures: list[str] = []
    try:
        if row.command:
            run, failures = await _run_command(runs_in, row, row.command)
        else:
            failures += checks.failures("the answer", answer, expected.output)
        for path, file in expected.files.items():
            failures += [failure async for failure in _file_failures(box, path, file)]
    except SandboxUnavailableError as error:
        failures.append(str(error).rstrip("."))
    return CheckedResult(value=int(not failures), reason="; ".join(failures) or "every check held", run=run)


async def _run_command(box: SandboxEnvironment, row: SuiteRow, command: str) -> tuple[RunEvidence, list[str]]:
    """Run the case's command. Return the evidence, and a description of each check on the command that failed."""
    run = RunEvidence(command=command)
    seconds = commands.scaled_timeout(row.agent_seconds)
    try:
        result = await box.exec([*_SHELL, command], timeout=seconds, timeout_retry=False)
    except TimeoutError as timeout:
        run.timed_out = True
        output = getattr(timeout, "truncated_output", None) or ""
        failures = [f"the command took over {seconds:,} s"]
    except PermissionError as error:
        run.exit_code = commands.CANNOT_EXECUTE
        output = str(error)
        failures = ["the command could not start"]
    else:
        run.exit_code = result.returncode
        output = result.stdout + result.stderr
        failures = _command_failures(result, row.checks)
    run.output = shortened(output, shell_tasks.MAX_OUTPUT_CHARACTERS)
    return run, failures


def _command_failures(result: ExecResult[str], expected: CaseChecks) -> list[str]:
    failures = []
    if result.returncode not in expected.exit_code:
        failures.append(f"the exit code is {result.returncode}, not {' or '.join(map(str, expected.exit_code))}")
    limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    for name, text_checks, streams in [
        ("stdout", expected.stdout, [result.stdout]),
        ("stderr", expected.stderr, [result.stderr]),
        ("output", expected.output, [result.stdout, result.stderr]),
    ]:
        if text_checks and any(len(stream.encode()) >= limit for stream in streams):
            failures.append(f"{name} is too long to check, at {limit >> 20} MiB or more")
        else:
            failures += checks.failures(name, "".join(streams), text_checks)
    return failures


async def _file_failures(box: Workspace, path: str, expected: FileChecks) -> AsyncIterator[str]:
    has_text_checks = expected.model_fields_set - {"exists"}
    try:
        data = await box.read_file(path, text=False, user="root")
    except (FileNotFoundError, NotADirectoryError):
        if expected.exists:
            yield f"{path} does not exist"
        return
    except (OSError, OutputLimitExceededError) as error:
        data = b""
        if has_text_checks:
            yield f"{path} cannot be read: {getattr(error, 'strerror', 'it is too large')}"
            return
    if not expected.exists:
        yield f"{path} exists"
    for failure in checks.failures(path, data.decode(errors="replace"), expected):
        yield failure
