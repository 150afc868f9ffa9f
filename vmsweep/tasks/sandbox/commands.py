"""The commands that a task itself runs in a sandbox, as opposed to the agent's."""

from collections.abc import Sequence

from inspect_ai.util import SandboxEnvironment, sandbox, store

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.records.sandbox import sample_record

SETUP_SECONDS = 300


class SetupFailed(Exception):
    """The row or its image is not as it must be. It is never the agent's doing."""


def workspace() -> Workspace:
    """The sample's sandbox. Requests made through it stay out of the transcript."""
    try:
        return sandbox().as_type(Workspace)  # type: ignore[type-abstract]
    except TypeError:
        raise SetupFailed("This task needs the sandbox `vm`.") from None


def stretched(seconds: int) -> int:
    """A timeout, for the speed of this sample's VM."""
    return round(seconds * store().get(sample_record.STORE_KEY, {"time_factor": 1})["time_factor"])


async def must(box: SandboxEnvironment, what: str, script: str, *arguments: str, stdin: str | None = None) -> str:
    """A step of set-up, in bash. `what` says what it means if the step fails."""
    try:
        argv = ["bash", "-euo", "pipefail", "-c", script, "bash", *arguments]
        result = await box.exec(argv, stdin, timeout=stretched(SETUP_SECONDS), timeout_retry=False)
    except TimeoutError:
        # Inspect takes a bare TimeoutError for a finished episode, and scores it.
        raise RuntimeError(f"A step of set-up timed out, so {what}.") from None
    if not result.success:
        raise SetupFailed(f"{what}: {shortened(result.stderr.strip(), 1000) or f'exit status {result.returncode}'}")
    return result.stdout


async def timed(
    box: SandboxEnvironment,
    argv: Sequence[str],
    seconds: int,
    stdin: bytes | None = None,
    env: dict[str, str] | None = None,
    user: str | None = None,
) -> RunEvidence:
    """Run code that the agent may have changed. The output is whole."""
    try:
        result = await box.exec(list(argv), stdin, env=env, user=user, timeout=stretched(seconds), timeout_retry=False)
    except TimeoutError as timeout:
        return RunEvidence(timed_out=True, output=getattr(timeout, "truncated_output", None) or "")
    except PermissionError as error:
        return RunEvidence(exit_code=126, output=str(error))
    return RunEvidence(exit_code=result.returncode, output=result.stdout + result.stderr)
