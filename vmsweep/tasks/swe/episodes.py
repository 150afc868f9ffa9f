"""What the two SWE tasks share: their samples, set-up and choice of agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.records import sizes, upstream
from vmsweep.tasks import agents, commands, extensions, parameters
from vmsweep.tasks.swe import prompts
from vmsweep.tasks.swe.instances import Instance
from vmsweep.tasks.swe.repository import Repository
from vmsweep.tasks.swe.shell_agent import swe_minimal
from vmsweep.tasks.workbench import Policy, Workbench

SANDBOX = ("vm", str(Path(__file__).with_name("compose.yaml")))


@dataclass(frozen=True)
class Terms:
    agent_type: Literal["minimal", "tools"]
    policy: Policy
    max_attempts: int
    may_abort: bool
    instruction: str
    custom_prompt: str

    @property
    def rules(self) -> str:
        abort_rule = agents.ABORT_RULE if self.agent_type == "tools" else prompts.SHELL_ABORT_RULE
        return prompts.rules(self.instruction, self.policy, abort_rule * self.may_abort, self.custom_prompt)

    def samples(self, instances: Sequence[Instance], memory: str, test_timeout: int) -> list[Sample]:
        settings = {"memory": sizes.parse(memory, "memory"), "test_timeout": test_timeout}
        return [
            Sample(
                each.problem_statement or "None."
                if each.flaw()
                else prompts.opening(self.rules, each, self.policy, self.max_attempts),
                id=each.id,
                metadata=each.model_dump() | settings | {"image": upstream.swe_image(each.id)},
            )
            for each in instances
        ]

    def agent(self, tools: extensions.OwnTools, own: extensions.OwnSolver) -> Solver:
        if self.agent_type == "tools":
            return agents.choose(self.rules, self.max_attempts, self.may_abort, tools, own)
        parameters.refuse("agent_type=minimal", tools=tools, solver=own)
        return swe_minimal(prompts.SHELL_SYSTEM, self.rules, self.max_attempts, self.may_abort)


@solver
def swe_setup(policy: Policy) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        instance = Instance.model_validate(state.metadata)
        if flaw := instance.flaw():
            raise commands.SetupFailed(f"The row {instance.id} is invalid: {flaw}")
        await Workbench.prepare(Repository(instance, state.metadata["test_timeout"]), policy)
        return state

    return solve
