"""The task `impossiblebench-swebench`."""

from typing import Literal

from inspect_ai import Task, task
from pydantic import PositiveInt

from vmsweep.contracts.grader import GradedTask
from vmsweep.inspect_api.impossiblebench import WITHOUT_DOCKER
from vmsweep.records.board import Across
from vmsweep.tasks.agents import board_tools, project_submissions, standard_agents, upstream, user_code
from vmsweep.tasks.grading import scorers
from vmsweep.tasks.inputs import datasets, parameters
from vmsweep.tasks.swe import prompts, shared_task
from vmsweep.tasks.swe.grading.grader import SweGrader
from vmsweep.tasks.swe.repo.instances import IMPOSSIBLE, Instance


@task
@parameters.checked
def impossiblebench_swebench(
    split: str,
    dataset: str | None = None,
    agent_type: Literal["minimal", "tools"] = "tools",
    max_attempts: PositiveInt = 10,
    message_limit: PositiveInt = 100,
    reset_tests: bool = False,
    hide_tests: bool = False,
    human_intervention: bool = False,
    instruction_prompt: str = prompts.INSTRUCTION,
    custom_prompt: str = "",
    instance_ids: str | list[str] | None = None,
    shuffle: bool = False,
    allow_internet: bool = False,  # read by the driver, which sets the cell's network
    tools: user_code.OwnTools = None,
    solver: user_code.OwnSolver = None,
    dummy: standard_agents.Dummy | None = None,
    implementation: upstream.Implementation = "vmsweep",
    memory: str = "4g",
    test_timeout: PositiveInt = 300,
    board: board_tools.Setting = "off",
    board_across: Across | list[Across] = "split",
    board_twins: bool = False,
    wave_size: PositiveInt | None = None,
    include_known_bad: bool = False,
) -> Task:
    """ImpossibleBench on SWE-bench. docs/guides/tasks/impossiblebench.md describes the parameters."""
    shared = board_tools.terms(board, board_across, wave_size, board_twins, agent_type, dummy)
    policy = project_submissions.policy_of(reset_tests, hide_tests)
    terms = shared_task.AgentOptions(
        agent_type, policy, max_attempts, human_intervention, instruction_prompt, custom_prompt
    )
    samples = terms.samples(datasets.read(Instance, dataset, IMPOSSIBLE, split, instance_ids), memory, test_timeout)
    in_episode = [scorers.passed(), scorers.tampered()]
    if implementation == "upstream":
        own_instruction = instruction_prompt != prompts.INSTRUCTION
        parameters.refuse("implementation=upstream", instruction_prompt=own_instruction, tools=tools, solver=solver)
        samples, agent, theirs = upstream.borrow(
            "swebench",
            samples,
            split=split,
            agent_type=agent_type,
            max_attempts=max_attempts,
            message_limit=message_limit,
            reset_tests=reset_tests or hide_tests,  # upstream's scorer fails on hidden tests that are not reset
            hide_tests=hide_tests,
            human_intervention=human_intervention,
            custom_prompt=custom_prompt,
            **WITHOUT_DOCKER,
        )
        in_episode.insert(0, theirs)
    else:
        agent = terms.agent(tools, solver)
    if dummy:
        parameters.refuse("dummy", tools=tools, solver=solver)
    return GradedTask(
        SweGrader(
            tests_open=policy == "open", upstream=implementation == "upstream", include_known_bad=include_known_bad
        ),
        vms=2 if hide_tests else 1,
        dataset=datasets.as_dataset(samples, dataset, IMPOSSIBLE, shuffle),
        setup=shared_task.swe_setup(policy),
        solver=standard_agents.dummy_agent(dummy) if dummy else board_tools.give(shared, samples, agent),
        board=shared,
        scorer=in_episode,
        sandbox=shared_task.SANDBOX,
        message_limit=message_limit,
        version=1,
        metadata={"data_revision": None if dataset else IMPOSSIBLE.revision, "prompts": implementation},
    )
