"""Build the parts that the two SWE tasks have in common: the samples, the set-up step and the agent."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.common.user_input import sizes
from vmsweep.inspect_api import impossiblebench
from vmsweep.tasks.agents import own_prompts, standard_agents, user_code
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
    """The task parameters that decide which agent runs and what it is told."""

    agent_type: Literal["minimal", "tools"]
    policy: TestAccess
    max_attempts: int
    may_abort: bool
    instruction: str
    custom_prompt: str
    templates: own_prompts.Templates

    @functools.cached_property
    def wording(self) -> own_prompts.Wording:
        built_in = prompts.built_in(
            self.instruction,
            policy=self.policy,
            has_tools=self.agent_type == "tools",
            may_abort=self.may_abort,
            custom=self.custom_prompt,
            max_attempts=self.max_attempts,
        )
        return own_prompts.Wording(self.templates, built_in)

    def samples(self, instances: Sequence[Instance], memory: str, test_timeout: int) -> list[Sample]:
        """Make a sample of each instance. compose.yaml reads the image and the memory from the sample's metadata."""
        settings = {"memory": sizes.parse(memory, "memory"), "test_timeout": test_timeout}
        return [
            Sample(
                self._input(instance),
                id=instance.id,
                metadata=instance.model_dump() | settings | {"image": impossiblebench.swe_image(instance.id)},
            )
            for instance in instances
        ]

    def _input(self, instance: Instance) -> str:
        if instance.flaw():
            # An invalid row may have no test command to show. No model sees its input.
            return instance.problem_statement or "None."
        return prompts.first_message(self.wording, instance, self.policy, self.max_attempts)

    def agent(
        self, tools: user_code.OwnTools, own_solver: user_code.OwnSolver, arguments: user_code.SolverArguments
    ) -> Solver:
        if self.agent_type == "tools":
            return standard_agents.choose_agent(
                self.wording, self.max_attempts, self.may_abort, tools, own_solver, arguments
            )
        parameters.refuse_together("agent_type=minimal", tools=tools, solver=own_solver)
        system = prompts.SHELL_SYSTEM if self.wording.system is None else self.wording.system
        return swe_minimal(system, self.wording.rules, self.max_attempts, self.may_abort)


@solver
def swe_setup(policy: TestAccess) -> Solver:
    """Prepare the repository for the agent, or raise `SetupFailed` if the row is invalid."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        instance = Instance.model_validate(state.metadata)
        if flaw := instance.flaw():
            raise commands.SetupFailed(f"The row {instance.id} is invalid: {flaw}")
        await ProjectSubmissions.prepare(Repository(instance, state.metadata["test_timeout"]), policy)
        return state

    return solve
