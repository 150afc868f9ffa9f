"""The tasks whose sweeps release 0.1.0 stored in runs/, beside this file."""

import numpy
from inspect_ai import Task, task
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import ChatMessageSystem, ChatMessageUser
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message


@task
def chat(data="rows.jsonl"):
    samples = [
        Sample([ChatMessageSystem(content="Be brief."), ChatMessageUser(content=row.input)], target=row.target)
        for row in json_dataset(data)
    ]
    return Task(samples, solver=[system_message("You count."), generate()], scorer=includes(), message_limit=9)


@task
def shuffled():
    numbers = numpy.random.permutation(100)
    return Task([Sample(f"Say {number}.", target=str(number)) for number in numbers], scorer=includes())
