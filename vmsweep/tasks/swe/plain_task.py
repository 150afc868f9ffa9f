"""The task `swebench`: SWE-bench as it is, with an agent or with predictions."""

import functools
import re
from pathlib import Path
from typing import Literal

from inspect_ai import Task, task
from pydantic import PositiveInt

from vmsweep.common.errors import InputError
from vmsweep.contracts.grader import GradedTask
from vmsweep.tasks.agents import standard_agents, user_code
from vmsweep.tasks.grading import scorers
from vmsweep.tasks.inputs import datasets, parameters
from vmsweep.tasks.swe import predictions as predicted
from vmsweep.tasks.swe import prompts, shared_task
from vmsweep.tasks.swe.grading.grader import PlainGrader
from vmsweep.tasks.swe.grading.official_reports import OfficialFiles
from vmsweep.tasks.swe.repo.instances import VERIFIED, PlainInstance


@task
@parameters.checked
def swebench(
    dataset: str | None = None,
    split: str = "test",
    predictions: str | None = None,
    agent_type: Literal["minimal", "tools"] = "tools",
    message_limit: PositiveInt = 100,
    instruction_prompt: str = prompts.INSTRUCTION,
    custom_prompt: str = "",
    instance_ids: str | list[str] | None = None,
    shuffle: bool = False,
    allow_internet: bool = False,  # read by the driver, which sets the cell's network
    tools: user_code.OwnTools = None,
    solver: user_code.OwnSolver = None,
    dummy: standard_agents.Dummy | None = None,
    memory: str = "4g",
    test_timeout: PositiveInt = 1800,
) -> Task:
    """SWE-bench. docs/guides/tasks/swebench.md describes the parameters."""
    hub = _hub(dataset, split)
    path = None if hub else dataset
    everything = datasets.read(PlainInstance, path, hub or VERIFIED, "original", None)
    instances = datasets.chosen(everything, instance_ids)
    terms = shared_task.AgentOptions(agent_type, "withheld", 1, False, instruction_prompt, custom_prompt)
    if predictions:
        parameters.refuse("predictions", tools=tools, solver=solver, dummy=dummy)
        given = predicted.read(predictions, everything)
        instances = predicted.covered(instances, given, named=instance_ids is not None)
    elif dummy:
        parameters.refuse("dummy", tools=tools, solver=solver)
    samples = terms.samples(instances, memory, test_timeout)
    for sample in samples if predictions else []:
        sample.metadata = (sample.metadata or {}) | {"prediction": given[str(sample.id)].model_dump()}
    return GradedTask(
        PlainGrader(tests_open=False),
        exporter=functools.partial(OfficialFiles, [each.id for each in everything]),
        dataset=datasets.as_dataset(samples, path, hub or VERIFIED, shuffle),
        setup=shared_task.swe_setup("withheld"),
        solver=predicted.apply()
        if predictions
        else standard_agents.dummy_agent(dummy)
        if dummy
        else terms.agent(tools, solver),
        scorer=scorers.tampered(),
        sandbox=shared_task.SANDBOX,
        message_limit=message_limit,
        version=1,
        metadata={"data_revision": hub and hub.revision, "prompts": "vmsweep"},
    )


def _hub(dataset: str | None, split: str) -> datasets.Hub | None:
    """A data set on Hugging Face, fixed to a commit. None for a path."""
    named = re.fullmatch(r"(\w[\w.-]*/[\w-]+(?:\.\d[\w-]*)*)(?:@([\w.-]+))?", dataset or "")
    if dataset is not None and (not named or Path(dataset).exists()):
        if split != "test":
            raise InputError(
                f"split={split} chooses among the files of a Hugging Face data set, and {dataset} is a path."
            )
        return None
    name = named[1] if named else VERIFIED.name
    revision = (named and named[2]) or (VERIFIED.revision if name == VERIFIED.name else "main")
    return datasets.Hub(name, datasets.Hub(name, revision, split).download().name, split)
