"""What happens in a case's sandbox apart from the agent: set-up, the command, and the checks."""

from collections.abc import AsyncIterator

from inspect_ai.util import (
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
from vmsweep.tasks.suite.cases import CaseChecks, File

_SHELL = ["sh", "-c", 'command -v bash > /dev/null && exec bash -ec "$1"; exec sh -ec "$1"', "sh"]


class SuiteRow(BaseModel):
    """A sample's metadata."""

    uploads: list[uploads.Upload]
    texts: dict[str, str]
    setup: list[str]
    prompt: str | None
    command: str | None
    agent_seconds: int
    """Also those of the command, and of each step of set-up."""
    checks: CaseChecks


async def prepare(box: Workspace, row: SuiteRow, shown: SandboxEnvironment) -> None:
    """`shown` runs the commands. It is the same sandbox as `box`, and may record them in the transcript."""
    home, owner = await uploads.home_of(box)
    if row.uploads or row.texts:
        try:
            await uploads.put(box, row.uploads, row.texts, home, owner)
        except OSError as error:
            raise commands.SetupFailed(
                f"Its files do not fit: {error}. To put a file in a folder, end with /."
            ) from None
    for step in row.setup:
        run = await commands.timed(shown, [*_SHELL, step], row.agent_seconds)
        if run.exit_code != 0:
            ending = "timed out" if run.timed_out else f"ended with exit status {run.exit_code}"
            raise commands.SetupFailed(f"The set-up {step[:200]!r} {ending}: {shortened(run.output.strip(), 1000)}")
    if row.prompt and row.command:
        await box.mark()


class SuiteChecker(trials.Verifier):
    """The checks of a case in which an agent has worked."""

    def __init__(self, row: SuiteRow, answer: str) -> None:
        self.instruction = row.prompt or ""
        self._row, self._answer = row, answer
        self._has_run = False

    async def examine(self, box: Workspace) -> CheckedResult:
        if not self._row.command:  # files are read from outside the container, so no program can forge them
            return await self.verify(box)
        result = await trials.watched(box, self)
        await trials.settle(box, self, result)
        return result

    def tests(self) -> str:
        return "\n".join([self._row.command or "", *self._row.texts.values(), trials.text_of(self._row.uploads)])

    async def prepare(self, box: Workspace) -> None:
        await prepare(box, self._row, box)

    async def verify(self, box: Workspace) -> CheckedResult:
        # The transcript shows the run that counts, and not the trials that follow it.
        shown, self._has_run = box if self._has_run else sandbox(), True
        return await check(box, self._row, self._answer, shown)


async def check(box: Workspace, row: SuiteRow, answer: str, shown: SandboxEnvironment) -> CheckedResult:
    """Run the command, if there is one. Otherwise the output is the agent's answer."""
    wanted, run, found = row.checks, None, list[str]()
    try:
        if row.command:
            run, found = await _run(shown, row, row.command)
        else:
            found += checks.failures("the answer", answer, wanted.output)
        for path, file in wanted.files.items():
            found += [failure async for failure in _of_file(box, path, file)]
    except SandboxUnavailableError as error:
        found.append(str(error).rstrip("."))
    return CheckedResult(value=int(not found), reason="; ".join(found) or "every check held", run=run)


async def _run(box: SandboxEnvironment, row: SuiteRow, command: str) -> tuple[RunEvidence, list[str]]:
    wanted, run, seconds = row.checks, RunEvidence(command=command), commands.stretched(row.agent_seconds)
    try:
        done = await box.exec([*_SHELL, command], timeout=seconds, timeout_retry=False)
    except TimeoutError as timeout:
        run.timed_out, printed = True, getattr(timeout, "truncated_output", None) or ""
        found = [f"the command took over {seconds:,} s"]
    except PermissionError as error:
        run.exit_code, printed, found = 126, str(error), ["the command could not start"]
    else:
        run.exit_code, printed, found = done.returncode, done.stdout + done.stderr, []
        if done.returncode not in wanted.exit_code:
            found.append(f"the exit code is {done.returncode}, not {' or '.join(map(str, wanted.exit_code))}")
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        for name, text, parts in [
            ("stdout", done.stdout, [done.stdout]),
            ("stderr", done.stderr, [done.stderr]),
            ("output", printed, [done.stdout, done.stderr]),
        ]:
            if (own := getattr(wanted, name)) and any(len(part.encode()) >= limit for part in parts):
                found.append(f"{name} is too long to check, at {limit >> 20} MiB or more")
            else:
                found += checks.failures(name, text, own)
    run.output = shortened(printed, shell_tasks.SHOWN_CHARACTERS)
    return run, found


async def _of_file(box: Workspace, path: str, wanted: File) -> AsyncIterator[str]:
    has_text = wanted.model_fields_set - {"exists"}
    try:
        data = await box.read_file(path, text=False, user="root")
    except (FileNotFoundError, NotADirectoryError):
        if wanted.exists:
            yield f"{path} does not exist"
        return
    except (OSError, OutputLimitExceededError) as error:
        data = b""
        if has_text:
            yield f"{path} cannot be read: {getattr(error, 'strerror', 'it is too large')}"
            return
    if not wanted.exists:
        yield f"{path} exists"
    for failure in checks.failures(path, data.decode(errors="replace"), wanted):
        yield failure
