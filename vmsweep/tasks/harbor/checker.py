"""Verify one step of an episode, trusting nothing that the agent left, with control runs in fresh VMs where needed."""

from collections.abc import Mapping, Sequence

from vmsweep.contracts.network_failures import CutOff, cut_off, explain, needed_by_tests
from vmsweep.contracts.workspace import Workspace, watching_network
from vmsweep.records.evidence.runs import CheckedResult
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.tasks.grading.forgery import trials
from vmsweep.tasks.harbor import preparation, rewards, verifier
from vmsweep.tasks.harbor.rows import HarborRow


class HarborChecker(trials.Verifier):
    """This verifies the step that has the given index. `instruction` holds all that the agent has been told so far."""

    def __init__(
        self, row: HarborRow, instruction: str, index: int = 0, tasks_own_files: Mapping[str, str] | None = None
    ) -> None:
        self.instruction = instruction
        self.tasks_own_files = tasks_own_files or {}
        self._row = row
        self._index = index
        self._step = row.all_steps[index]
        self._tests: str | None = None
        self._control: tuple[CheckedResult, verifier.RewardFiles] | None = None

    async def examine(self, box: Workspace) -> tuple[CheckedResult, Sequence[NetworkAttempt]]:
        """Verify the step and check for a forged result. Return the result and the verifier's network attempts."""
        with watching_network() as attempts:
            result = await trials.verify_and_watch(box, self)
        await trials.run_needed_trials(box, self, result)
        return result, attempts if result.run else []

    def tests(self) -> str:
        if self._tests is None:
            self._tests = trials.text_of(self._step.verifier.uploads)
        return self._tests

    @property
    def has_solution(self) -> bool:
        return self._row.has_solution

    async def prepare(self, box: Workspace) -> None:
        """Bring a fresh sandbox to the start of the step. The task's solution, if any, does the earlier steps."""
        await preparation.prepare(box, self._row)
        for index, step in enumerate(self._row.steps[: self._index]):
            if self.has_solution:
                await verifier.solve(box, step)
            if not step.separate:  # A later step may rely on what this verifier leaves behind.
                await verifier.run_verifier(box, self._row, index)
            await preparation.prepare_later_step(box, self._row.steps[index + 1])

    async def solve(self, box: Workspace) -> None:
        await verifier.solve(box, self._step)

    async def verify(self, box: Workspace) -> CheckedResult:
        """Run the verifier. If the code under test may have written reward.json, settle that with a control run."""
        result, (as_json, as_text) = await verifier.run_verifier(box, self._row, self._index)
        if as_json is not None and result.value and rewards.is_json_in_doubt(as_json, as_text, self.tests()):
            control, (control_json, _) = await self._run_control(box)
            if control_json is None and control.value is None:
                result.doubt = "nothing shows that the verifier itself writes the reward.json that gave the reward"
            elif control_json is None:
                result.foreign_json = True
                verifier.set_reward(result, (None, as_text))
        return result

    async def _run_control(self, box: Workspace) -> tuple[CheckedResult, verifier.RewardFiles]:
        """Find out which files the verifier writes in a fresh VM, on the task's solution if it has one."""
        if self._control is None:
            async with box.fresh_copy(recorded=False) as fresh:
                await self._prepare_and_solve(fresh)
                with watching_network():
                    self._control = await verifier.run_verifier(fresh, self._row, self._index)
        return self._control

    async def require_downloads(self, box: Workspace, attempts: Sequence[NetworkAttempt]) -> None:
        """Raise `CutOff` if a verifier that gave no pass needed a host that it could not reach.

        A verifier that cannot fetch its test runner still writes a reward of 0. But the failed network attempt may have
        come from the agent's code, so the verifier is run again in a fresh VM, on the task's solution if it has one.
        """
        if failed := cut_off(attempts):
            async with box.fresh_copy(recorded=False) as fresh:
                await self._prepare_and_solve(fresh)
                result, control_attempts = await verifier.verify(fresh, self._row, self._index)
            if result.run is None:
                raise CutOff(f"{explain('The verifier', failed)} In a fresh VM, {result.reason}.")
            if needed := needed_by_tests(failed, control_attempts, passed=(result.value or 0) >= 1):
                raise CutOff(explain("The verifier", needed))

    async def _prepare_and_solve(self, fresh: Workspace) -> None:
        with watching_network():
            await self.prepare(fresh)
            if self.has_solution:
                await self.solve(fresh)
