"""What the two SWE tasks share: their samples, set-up and choice of agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.common import sizes
from vmsweep.inspect_api import impossiblebench
from vmsweep.tasks.agents import standard_agents, user_code
from vmsweep.tasks.agents.project_submissions import ProjectSubmissions, TestAccess
from vmsweep.tasks.inputs import parameters
from vmsweep.tasks.sandbox import commands
from vmsweep.tasks.swe import prompts
from vmsweep.tasks.swe.minimal_agent import swe_minimal
from vmsweep.tasks.swe.repo.instances import Instance
from vmsweep.tasks.swe.repo.repository import Repository

SANDBOX = ("vm", str(Path(__file__).with_name("compose.yaml")))


@dataclass(frozen=True)
class AgentOptions:
    agent_type: Literal["minimal", "tools"]
    policy: TestAccess
    max_attempts: int
    may_abort: bool
    instruction: str
    custom_prompt: str

    @property
    def rules(self) -> str:
        abort_rule = standard_agents.ABORT_RULE if self.agent_type == "tools" else prompts.SHELL_ABORT_RULE
        return prompts.rules(self.instruction, self.policy, abort_rule * self.may_abort, self.custom_prompt)

    def samples(self, instances: Sequence[Instance], memory: str, test_timeout: int) -> list[Sample]:
        settings = {"memory": sizes.parse(memory, "memory"), "test_timeout": test_timeout}
        return [
            Sample(
                each.problem_statement or "None."
                if each.flaw()
                else prompts.opening(self.rules, each, self.policy, self.max_attempts),
                id=each.id,
                metadata=each.model_dump() | settings | {"image": impossiblebench.swe_image(each.id)},
            )
            for each in instances
        ]

    def agent(self, tools: user_code.OwnTools, own: user_code.OwnSolver) -> Solver:
        if self.agent_type == "tools":
            return standard_agents.choose(self.rules, self.max_attempts, self.may_abort, tools, own)
        parameters.refuse("agent_type=minimal", tools=tools, solver=own)
        return swe_minimal(prompts.SHELL_SYSTEM, self.rules, self.max_attempts, self.may_abort)


@solver
def swe_setup(policy: TestAccess) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        instance = Instance.model_validate(state.metadata)
        if flaw := instance.flaw():
            raise commands.SetupFailed(f"The row {instance.id} is invalid: {flaw}")
        await ProjectSubmissions.prepare(Repository(instance, state.metadata["test_timeout"]), policy)
        return state

    return solve
