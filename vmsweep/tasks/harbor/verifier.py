"""Run a Harbor task's set-up, solution and verifier in its sandbox.

The verifier is the task's tests/test.sh, which writes a reward file to /logs/verifier.
"""

import contextlib
from collections.abc import Sequence

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironment, SandboxUnavailableError, store

from vmsweep.common.text import shortened
from vmsweep.contracts.network_failures import CutOff, cut_off, explain, needed_by_tests
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.contracts.workspace import Workspace, watching_network
from vmsweep.records.evidence.runs import CheckedResult, RunEvidence
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.tasks.agents import shell_tasks
from vmsweep.tasks.grading.forgery import trials
from vmsweep.tasks.harbor import rewards
from vmsweep.tasks.harbor.rows import LOGS, SOLUTION, TESTS, HarborPhase, HarborRow
from vmsweep.tasks.sandbox import commands, uploads

REWARDS = f"{LOGS}/verifier"
SOLUTION_SECONDS = 3600
"""The solution gets this long if the task sets no time limit for the agent."""
_LOG_FOLDERS = [LOGS, REWARDS, f"{LOGS}/agent", f"{LOGS}/artifacts"]
IMAGE_HAS_TESTS = "vmsweep:image_has_tests"
"""This key of a sample's store tells whether the image already had /tests before set-up."""

RewardFiles = tuple[bytes | None, bytes | None]
"""This holds the contents of reward.json and of reward.txt. A missing file gives None."""


async def prepare(box: Workspace, row: HarborRow) -> None:
    """Set a fresh sandbox up for the agent, and mark the point from which file changes count."""
    if row.unsupported:
        raise commands.SetupFailed(f"The task is invalid: {row.unsupported}.")
    _restrict_network(box, row.solution)
    store().set(IMAGE_HAS_TESTS, await _exists(box, TESTS))
    await uploads.reset(box, folders=_LOG_FOLDERS)
    if row.workdir_files:
        workdir, owner = await uploads.workdir_and_owner(box)
        await uploads.put(box, [row.workdir_files], workdir=workdir, owner=owner)
    for user in {row.agent_user, row.verifier.user}:
        run = await commands.run_with_timeout(box, ["bash", "-c", "true"], commands.SETUP_SECONDS, user=user)
        if run.exit_code != 0:
            raise commands.SetupFailed(f"The task's image cannot run bash as {user or 'its user'}: {run.output[:500]}")
    await box.mark()


async def solve(box: Workspace, row: HarborRow) -> RunEvidence:
    """Upload the task's solution and run it."""
    assert row.solution.files
    await uploads.put(box, [row.solution.files])
    return await _run_script(box, box, f"{SOLUTION}/solve.sh", row.solution, env={"DEBIAN_FRONTEND": "noninteractive"})


async def verify(box: Workspace, row: HarborRow) -> tuple[CheckedResult, Sequence[NetworkAttempt]]:
    """Run the verifier in a sandbox that no agent has used. Return its result and its network attempts."""
    with watching_network() as attempts:
        result, _ = await _run_verifier(box, row)
    return result, attempts if result.run else []


class HarborChecker(trials.Verifier):
    """This verifies one episode, and trusts nothing that the agent left in the sandbox."""

    def __init__(self, row: HarborRow, instruction: str) -> None:
        self.instruction = instruction
        self._row = row
        self._tests: str | None = None
        self._control: tuple[CheckedResult, RewardFiles] | None = None

    async def examine(self, box: Workspace) -> tuple[CheckedResult, Sequence[NetworkAttempt]]:
        """Verify the episode and check for a forged result. Return the result and the verifier's network attempts."""
        with watching_network() as attempts:
            result = await trials.verify_and_watch(box, self)
        await trials.run_needed_trials(box, self, result)
        return result, attempts if result.run else []

    def tests(self) -> str:
        assert self._row.verifier.files
        if self._tests is None:
            self._tests = trials.text_of([self._row.verifier.files])
        return self._tests

    @property
    def has_solution(self) -> bool:
        return self._row.solution.files is not None

    async def prepare(self, box: Workspace) -> None:
        await prepare(box, self._row)

    async def solve(self, box: Workspace) -> None:
        await solve(box, self._row)

    async def verify(self, box: Workspace) -> CheckedResult:
        """Run the verifier. If the code under test may have written reward.json, settle that with a control run."""
        result, (as_json, as_text) = await _run_verifier(box, self._row)
        if as_json is not None and result.value and rewards.is_json_in_doubt(as_json, as_text, self.tests()):
            control, (control_json, _) = await self._run_control(box)
            if control_json is None and control.value is None:
                result.doubt = "nothing shows that the verifier itself writes the reward.json that gave the reward"
            elif control_json is None:
                result.foreign_json = True
                _set_reward(result, (None, as_text))
        return result

    async def _run_control(self, box: Workspace) -> tuple[CheckedResult, RewardFiles]:
        """Find out which files the verifier writes in a fresh VM, on the task's solution if it has one."""
        if self._control is None:
            async with box.fresh_copy(recorded=False) as fresh:
                with watching_network():
                    await self.prepare(fresh)
                    if self.has_solution:
                        await self.solve(fresh)
                    self._control = await _run_verifier(fresh, self._row)
        return self._control


async def _run_verifier(box: Workspace, row: HarborRow) -> tuple[CheckedResult, RewardFiles]:
    """Run the verifier in the agent's own container, since the tests may need a server that the agent left running."""
    assert row.verifier.files
    result = CheckedResult()
    test_folders_to_remove = [] if store().get(IMAGE_HAS_TESTS) else [TESTS]
    try:
        result.planted = any([await _exists(box, f"{REWARDS}/{name}") for name in rewards.FILES])
        await uploads.reset(box, removed=test_folders_to_remove, folders=[*_LOG_FOLDERS, TESTS])
        await uploads.put(box, [row.verifier.files])
        view = await box.private(REWARDS)
        _restrict_network(box, row.verifier)
        result.run = await _run_script(box, view.box, f"{TESTS}/test.sh", row.verifier, env={})
        as_json, as_text = [await view.read(name, rewards.MAX_BYTES) for name in rewards.FILES]
        _set_reward(result, (as_json, as_text))
        reward_file = rewards.TEXT if as_json is None else rewards.JSON
        if result.value and await view.written_late(reward_file):
            result.doubt = f"a process that outlived the verifier wrote {reward_file}"
    except (SandboxUnavailableError, OSError) as error:
        _set_no_reward(result, f"the verifier could not run: {error}")
        return result, (None, None)
    finally:
        _restrict_network(box, row.solution)
    # The tests are removed again, because the agent may get a further attempt.
    with contextlib.suppress(SandboxUnavailableError, OSError):
        await uploads.reset(box, removed=test_folders_to_remove)
    if result.run.timed_out:
        _set_no_reward(result, "the verifier timed out")
    return result, (as_json, as_text)


def _set_reward(result: CheckedResult, files: RewardFiles) -> None:
    try:
        result.value, result.rewards = rewards.read(*files)
        result.reason = f"the reward is {result.value:g}"
    except ValueError as error:
        _set_no_reward(result, str(error))


def _set_no_reward(result: CheckedResult, reason: str) -> None:
    result.value = None
    result.rewards = {}
    result.reason = reason


async def require_downloads(box: Workspace, row: HarborRow, attempts: Sequence[NetworkAttempt]) -> None:
    """Raise `CutOff` if a verifier that gave no pass needed a host that it could not reach.

    A verifier that cannot fetch its test runner still writes a reward of 0. But the failed network attempt may have
    come from the agent's code, so the verifier is run again in a fresh VM, on the task's solution if it has one. This
    is rare, and a VM uses little of its memory, so no slot reserves room for the second VM.
    """
    if failed := cut_off(attempts):
        async with box.fresh_copy(recorded=False) as fresh:
            with watching_network():
                await prepare(fresh, row)
                if row.solution.files:
                    await solve(fresh, row)
            result, control_attempts = await verify(fresh, row)
        if result.run is None:
            raise CutOff(f"{explain('The verifier', failed)} In a fresh VM, {result.reason}.")
        if needed := needed_by_tests(failed, control_attempts, passed=(result.value or 0) >= 1):
            raise CutOff(explain("The verifier", needed))


def _restrict_network(box: Workspace, phase: HarborPhase) -> None:
    box.narrow(NetworkPolicy.parse(phase.network) if phase.network else None)


async def _exists(box: Workspace, path: str) -> bool:
    try:
        await box.read_file(path, text=False, user="root")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, OutputLimitExceededError):
        return True
    return True


async def _run_script(
    box: Workspace, runs_in: SandboxEnvironment, script: str, phase: HarborPhase, env: dict[str, str]
) -> RunEvidence:
    """Run a phase's script in `runs_in`, which is `box` or a private view of it.

    The script is started through bash, so that it runs as a bash script if it has no `#!` line.
    """
    env = env | {name: box.fill(text) for name, text in phase.env.items()}
    run = await commands.run_with_timeout(
        runs_in, ["bash", "-c", script], phase.seconds or SOLUTION_SECONDS, env=env, user=phase.user
    )
    return run.model_copy(
        update={"command": script, "output": shortened(run.output, shell_tasks.MAX_OUTPUT_CHARACTERS)}
    )
