"""Run the commands that a task itself needs in a sandbox, such as its set-up and its tests."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

import anyio
from inspect_ai.util import SandboxEnvironment, sandbox, store

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.records.sandbox import sample_record

SETUP_SECONDS = 300
CANNOT_EXECUTE = 126
"""A shell exits with this status when it finds a command but cannot run it."""


class SetupFailed(Exception):
    """Set-up failed because of a fault in the row or its image. The agent is never to blame for this error."""


def workspace() -> Workspace:
    """Return the sample's sandbox. Requests that are made through the returned object stay out of the transcript."""
    try:
        return sandbox().as_type(Workspace)  # type: ignore[type-abstract]
    except TypeError:
        raise SetupFailed("This task needs the sandbox `vm`.") from None


def scaled_timeout(seconds: int) -> int:
    """Scale a timeout for the speed of this sample's VM."""
    return round(seconds * store().get(sample_record.STORE_KEY, {"time_factor": 1})["time_factor"])


async def run_setup_step(
    box: SandboxEnvironment, what: str, script: str, *arguments: str, stdin: str | None = None
) -> str:
    """Run a set-up script in bash and return its standard output. Raise `SetupFailed` if the script fails.

    `what` goes into the error message, and says what a failure means, such as "git cannot read the project".
    """
    try:
        argv = ["bash", "-euo", "pipefail", "-c", script, "bash", *arguments]
        result = await box.exec(argv, stdin, timeout=scaled_timeout(SETUP_SECONDS), timeout_retry=False)
    except TimeoutError:
        # Inspect takes a bare TimeoutError for a finished episode, and scores it.
        raise RuntimeError(f"A step of set-up timed out, so {what}.") from None
    if not result.success:
        raise SetupFailed(f"{what}: {shortened(result.stderr.strip(), 1000) or f'exit status {result.returncode}'}")
    return result.stdout


async def run_with_timeout(
    box: SandboxEnvironment,
    argv: Sequence[str],
    seconds: int,
    stdin: bytes | None = None,
    env: dict[str, str] | None = None,
    user: str | None = None,
) -> RunEvidence:
    """Run code that the agent may have changed, and return how it ended, with its output unshortened.

    A timeout, or a program that cannot be executed, is reported in the result and is not raised.
    """
    try:
        result = await box.exec(
            list(argv), stdin, env=env, user=user, timeout=scaled_timeout(seconds), timeout_retry=False
        )
    except TimeoutError as timeout:
        return RunEvidence(timed_out=True, output=getattr(timeout, "truncated_output", None) or "")
    except PermissionError as error:
        return RunEvidence(exit_code=CANNOT_EXECUTE, output=str(error))
    return RunEvidence(exit_code=result.returncode, output=result.stdout + result.stderr)


@contextlib.contextmanager
def fail_after(box: Workspace, seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` if the block takes longer than this, not counting the time for which `box` is paused."""
    end, loop = box.clock() + seconds, asyncio.get_running_loop()

    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := end - box.clock()) > 0:
            timer = loop.call_later(max(left, 0.1), check)
        else:
            scope.deadline = loop.time()

    timer = loop.call_later(seconds, check)
    try:
        with anyio.fail_after(None) as scope:
            yield
    finally:
        timer.cancel()
