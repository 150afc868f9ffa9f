"""Set a Harbor task's sandboxes up: the agent's at the start and before each step, and a separate verifier's."""

import contextlib
import posixpath
from collections.abc import Iterable

import anyio
from inspect_ai.util import OutputLimitExceededError, store

from vmsweep.common.text import shortened
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.harbor.rows import ARTIFACTS, LOGS, REWARDS, TESTS, HarborRow, HarborStep, Healthcheck
from vmsweep.tasks.sandbox import commands, uploads

LOG_FOLDERS = [LOGS, REWARDS, f"{LOGS}/agent", ARTIFACTS]
IMAGE_HAS_TESTS = "vmsweep:image_has_tests"
"""This key of a sample's store tells whether the image already had /tests before set-up."""
UNLIMITED_SECONDS = 3600
"""A solution or a step's set-up gets this long where Harbor sets no time limit."""
_QUOTED_CHARACTERS = 500


async def prepare(box: Workspace, row: HarborRow) -> None:
    """Set a fresh sandbox up for the agent's first step, and mark the point from which file changes count."""
    if row.unsupported:
        raise commands.SetupFailed(f"The task is invalid: {row.unsupported}.")
    first = row.all_steps[0]
    store().set(IMAGE_HAS_TESTS, await exists(box, TESTS))
    await uploads.reset(box, folders=LOG_FOLDERS)
    if row.workdir_files:
        await _put_in_workdir(box, row.workdir_files)
    await _require_bash(box, {first.agent_user, first.agent_user if first.separate else first.verifier.user})
    if problem := await _set_step_up(box, first):
        raise commands.SetupFailed(f"In the step {first.step_name}, {problem}")
    await box.mark()


async def prepare_later_step(box: Workspace, step: HarborStep) -> str | None:
    """Set a step up after the one before it. Return what went wrong, if anything, which may be the agent's doing."""
    for folder in LOG_FOLDERS[1:]:
        with contextlib.suppress(OSError):  # A mounted folder is emptied, but cannot be removed.
            await uploads.reset(box, removed=[folder])
    try:
        await uploads.reset(box, folders=LOG_FOLDERS)
        return await _set_step_up(box, step)
    except OSError as error:
        return f"its files could not be copied in: {shortened(str(error), _QUOTED_CHARACTERS)}"


async def prepare_verifier(box: Workspace, step: HarborStep) -> None:
    """Set up the fresh VM of a step's separate verifier, before anything of the agent's enters it."""
    assert step.separate
    try:
        await uploads.reset(box, folders=LOG_FOLDERS)
        if step.separate.workdir_files:
            await _put_in_workdir(box, step.separate.workdir_files)
        if not step.separate.has_tests:
            await uploads.put(box, step.verifier.uploads)
    except OSError as error:
        raise commands.SetupFailed(f"The task's files cannot be copied to its verifier: {error}") from None
    script = f"test -f {TESTS}/test.sh && {{ test -x {TESTS}/test.sh || chmod +x {TESTS}/test.sh; }}"
    run = await commands.run_with_timeout(box, ["bash", "-c", script], commands.SETUP_SECONDS, user="root")
    if run.exit_code != 0:
        raise commands.SetupFailed(f"The verifier's image needs bash and {TESTS}/test.sh. The check {_ending(run)}")
    if step.verifier.user:
        await _require_bash(box, [step.verifier.user])


async def _set_step_up(box: Workspace, step: HarborStep) -> str | None:
    """Copy a step's files in, run its setup.sh, and wait for its health check. Return what went wrong, if anything."""
    restrict_network(box, step.setup_network)
    try:
        if step.setup_files:
            try:
                workdir, owner = await uploads.workdir_and_owner(box)
            except (commands.SetupFailed, ValueError):
                return "the set-up could not find the working folder"
            await uploads.put(box, [step.setup_files], workdir=workdir, owner=owner)
            if step.has_setup_script:
                script = posixpath.join(workdir, "setup.sh")
                run = await commands.run_with_timeout(box, ["bash", script], UNLIMITED_SECONDS, user=step.agent_user)
                if run.exit_code != 0:
                    return f"the set-up {_ending(run)}"
        return await _await_health(box, step.healthcheck, step.agent_user) if step.healthcheck else None
    finally:
        restrict_network(box, step.solution.network)


async def _await_health(box: Workspace, check: Healthcheck, user: str | None) -> str | None:
    """Repeat a health check until it passes. Failures count only after its start period, as in Docker."""
    counts_from = box.clock() + commands.scaled_timeout(round(check.start_period_sec))
    failures = 0
    while True:
        counts = box.clock() >= counts_from
        seconds = max(1, round(check.timeout_sec))
        run = await commands.run_with_timeout(box, ["bash", "-c", check.command], seconds, user=user)
        if run.exit_code == 0:
            return None
        failures += counts
        if counts and failures >= check.retries:
            return f"the health check {_ending(run)}"
        slowness = commands.scaled_timeout(1)
        await anyio.sleep(check.interval_sec * slowness if counts else check.start_interval_sec)


def _ending(run: RunEvidence) -> str:
    ending = "timed out" if run.timed_out else f"exited with {run.exit_code}"
    output = shortened(run.output.strip(), _QUOTED_CHARACTERS)
    return f"{ending} ({output})" if output else ending


async def _put_in_workdir(box: Workspace, files: uploads.Upload) -> None:
    workdir, owner = await uploads.workdir_and_owner(box)
    await uploads.put(box, [files], workdir=workdir, owner=owner)


async def _require_bash(box: Workspace, users: Iterable[str | None]) -> None:
    for user in users:
        run = await commands.run_with_timeout(box, ["bash", "-c", "true"], commands.SETUP_SECONDS, user=user)
        if run.exit_code != 0:
            raise commands.SetupFailed(f"The task's image cannot run bash as {user or 'its user'}: {run.output[:500]}")


def restrict_network(box: Workspace, policy: str | None) -> None:
    box.narrow(NetworkPolicy.parse(policy) if policy else None)


async def exists(box: Workspace, path: str) -> bool:
    try:
        await box.read_file(path, text=False, user="root")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, OutputLimitExceededError):
        return True
    return True
