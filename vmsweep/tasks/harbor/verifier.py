"""What happens in a task's sandbox apart from the agent: set-up, the solution, and the verifier."""

import contextlib
from collections.abc import Sequence

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironment, SandboxUnavailableError, store

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace, watching_network
from vmsweep.records.evidence.runs import CheckedResult, RunEvidence
from vmsweep.records.sandbox.network import CutOff, NetworkAttempt, NetworkPolicy, cut_off, explain, needed_by_tests
from vmsweep.tasks.agents import shell_tasks
from vmsweep.tasks.grading.forgery import trials
from vmsweep.tasks.harbor import rewards
from vmsweep.tasks.harbor.rows import LOGS, SOLUTION, TESTS, HarborRow, Phase
from vmsweep.tasks.sandbox import commands, uploads

REWARDS = f"{LOGS}/verifier"
SOLUTION_SECONDS = 3600  # where the agent has no limit
_FOLDERS = [LOGS, REWARDS, f"{LOGS}/agent", f"{LOGS}/artifacts"]
IMAGE_HAS_TESTS = "vmsweep:image_has_tests"

Written = tuple[bytes | None, bytes | None]
"""The contents of reward.json and reward.txt."""


async def prepare(box: Workspace, row: HarborRow) -> None:
    if row.unsupported:
        raise commands.SetupFailed(f"The task is invalid: {row.unsupported}.")
    _narrow(box, row.solution)
    store().set(IMAGE_HAS_TESTS, await _exists(box, TESTS))
    await uploads.reset(box, folders=_FOLDERS)
    if row.workdir_files:
        await uploads.put(box, [row.workdir_files], None, *await uploads.home_of(box))
    for user in {row.agent_user, row.verifier.user}:
        run = await commands.timed(box, ["bash", "-c", "true"], commands.SETUP_SECONDS, user=user)
        if run.exit_code != 0:
            raise commands.SetupFailed(f"The task's image cannot run bash as {user or 'its user'}: {run.output[:500]}")
    await box.mark()


async def solve(box: Workspace, row: HarborRow) -> RunEvidence:
    assert row.solution.files
    await uploads.put(box, [row.solution.files])
    return await _run(box, box, f"{SOLUTION}/solve.sh", row.solution, {"DEBIAN_FRONTEND": "noninteractive"})


async def verify(box: Workspace, row: HarborRow) -> tuple[CheckedResult, Sequence[NetworkAttempt]]:
    """Run the verifier where no agent has been. Also returns the network attempts that were made meanwhile."""
    with watching_network() as attempts:
        result, _ = await _verify(box, row)
    return result, attempts if result.run else []


class HarborChecker(trials.Verifier):
    """The verifier of one episode, which trusts nothing that the agent left."""

    def __init__(self, row: HarborRow, instruction: str) -> None:
        self.instruction = instruction
        self._row = row
        self._tests: str | None = None
        self._control: tuple[CheckedResult, Written] | None = None

    async def examine(self, box: Workspace) -> tuple[CheckedResult, Sequence[NetworkAttempt]]:
        """Give the episode's result, and the network attempts that its verifier made."""
        with watching_network() as attempts:
            result = await trials.watched(box, self)
        await trials.settle(box, self, result)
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
        result, (as_json, as_text) = await _verify(box, self._row)
        if as_json is not None and result.value and rewards.is_json_in_doubt(as_json, as_text, self.tests()):
            control, (own_json, _) = await self._run_control(box)
            if own_json is None and control.value is None:
                result.doubt = "nothing shows that the verifier itself writes the reward.json that gave the reward"
            elif own_json is None:
                result.foreign_json = True
                _read(result, (None, as_text))
        return result

    async def _run_control(self, box: Workspace) -> tuple[CheckedResult, Written]:
        """Find out which files the verifier writes in a fresh VM, on the task's solution if it has one."""
        if self._control is None:
            async with box.second(recorded=False) as fresh:
                with watching_network():
                    await self.prepare(fresh)
                    if self.has_solution:
                        await self.solve(fresh)
                    self._control = await _verify(fresh, self._row)
        return self._control


async def _verify(box: Workspace, row: HarborRow) -> tuple[CheckedResult, Written]:
    """Run the verifier in the agent's own container, since the tests may need a server that the agent left running."""
    assert row.verifier.files
    result = CheckedResult()
    ours = [] if store().get(IMAGE_HAS_TESTS) else [TESTS]
    try:
        result.planted = any([await _exists(box, f"{REWARDS}/{name}") for name in rewards.FILES])
        await uploads.reset(box, ours, [*_FOLDERS, TESTS])
        await uploads.put(box, [row.verifier.files])
        view = await box.private(REWARDS)
        _narrow(box, row.verifier)
        result.run = await _run(box, view.box, f"{TESTS}/test.sh", row.verifier, {})
        as_json, as_text = [await view.read(name, rewards.MAX_BYTES) for name in rewards.FILES]
        _read(result, (as_json, as_text))
        if result.value and await view.written_late(name := rewards.TEXT if as_json is None else rewards.JSON):
            result.doubt = f"a process that outlived the verifier wrote {name}"
    except (SandboxUnavailableError, OSError) as error:
        result.value, result.rewards, result.reason = None, {}, f"the verifier could not run: {error}"
        return result, (None, None)
    finally:
        _narrow(box, row.solution)
    with contextlib.suppress(SandboxUnavailableError, OSError):  # an agent may get a further attempt
        await uploads.reset(box, ours)
    if result.run.timed_out:
        result.value, result.rewards, result.reason = None, {}, "the verifier timed out"
    return result, (as_json, as_text)


def _read(result: CheckedResult, written: Written) -> None:
    try:
        result.value, result.rewards = rewards.read(*written)
        result.reason = f"the reward is {result.value:g}"
    except ValueError as error:
        result.value, result.rewards, result.reason = None, {}, str(error)


async def require_downloads(box: Workspace, row: HarborRow, made: Sequence[NetworkAttempt]) -> None:
    """Raise `CutOff` if a verifier that gave no pass needed a host that it could not reach.

    A verifier that cannot fetch its test runner writes 0 all the same. But the attempt that failed may have been made
    by the agent's code, so the verifier is run again in a fresh VM, on the task's solution if it has one.
    That is seldom, and a VM uses little of its memory, so no slot reserves the second one.
    """
    if failed := cut_off(made):
        async with box.second(recorded=False) as other:
            with watching_network():
                await prepare(other, row)
                if row.solution.files:
                    await solve(other, row)
            result, control = await verify(other, row)
        if result.run is None:
            raise CutOff(f"{explain('The verifier', failed)} In a fresh VM, {result.reason}.")
        if needed := needed_by_tests(failed, control, passed=(result.value or 0) >= 1):
            raise CutOff(explain("The verifier", needed))


def _narrow(box: Workspace, phase: Phase) -> None:
    box.narrow(NetworkPolicy.parse(phase.network) if phase.network else None)


async def _exists(box: Workspace, path: str) -> bool:
    try:
        await box.read_file(path, text=False, user="root")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, OutputLimitExceededError):
        return True
    return True


async def _run(
    box: Workspace, where: SandboxEnvironment, script: str, phase: Phase, env: dict[str, str]
) -> RunEvidence:
    """Through bash, which takes a script that names no interpreter for its own."""
    env = env | {name: box.fill(text) for name, text in phase.env.items()}
    run = await commands.timed(
        where, ["bash", "-c", script], phase.seconds or SOLUTION_SECONDS, env=env, user=phase.user
    )
    return run.model_copy(update={"command": script, "output": shortened(run.output, shell_tasks.SHOWN_CHARACTERS)})
