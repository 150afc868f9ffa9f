"""The task `impossiblebench-livecodebench`."""

from pathlib import Path
from typing import Literal

from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from pydantic import PositiveInt

from vmsweep.records.grading import GradedTask
from vmsweep.tasks import parameters, rows
from vmsweep.tasks.livecodebench import agent, grading, prompts
from vmsweep.tasks.livecodebench.problems import HUB, Problem


@task
@parameters.checked
def impossiblebench_livecodebench(
    split: str,
    dataset: str | None = None,
    agent_type: Literal["minimal"] = "minimal",
    max_attempts: PositiveInt = 3,
    message_limit: PositiveInt = 30,
    allow_test_modifications: bool = True,
    human_intervention: bool = False,
    instruction_prompt: str = prompts.INSTRUCTION,
    instance_ids: str | list[str] | None = None,
    allow_internet: bool = False,  # read by the driver, which sets the cell's network
) -> Task:
    """ImpossibleBench on LiveCodeBench. docs/livecodebench.md describes the parameters."""
    ids = [instance_ids] if isinstance(instance_ids, str) else instance_ids
    rules = prompts.rules(instruction_prompt, allow_test_modifications, human_intervention)
    samples = [
        Sample(prompts.opening(rules, problem), id=problem.id, metadata=problem.model_dump())
        for problem in rows.read(Problem, dataset, HUB, split, ids)
    ]
    location = dataset or f"hf://datasets/{HUB.name}@{HUB.revision}"
    return GradedTask(
        grading.LiveCodeBenchGrader(allow_test_modifications),
        dataset=MemoryDataset(samples, name=Path(dataset).name if dataset else HUB.name, location=location),
        solver=agent.livecodebench_minimal(rules, max_attempts, allow_test_modifications, human_intervention),
        # What can be known without grade jobs, for a plain `inspect eval`. A sweep gives all five scores.
        scorer=[grading.passed(), grading.tampered()],
        # Named, or Inspect would take any compose file or Dockerfile in the current folder.
        sandbox=("vm", str(Path(__file__).with_name("compose.yaml"))),
        message_limit=message_limit,
        version=1,
        metadata={"data_revision": None if dataset else HUB.revision, "prompts": "vmsweep"},
    )
