"""A task with no sandbox and a slow scripted model, which benchmarks/sweeps.py runs."""

import asyncio
import random

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import modelapi
from inspect_ai.scorer import includes

from vmsweep.tasks.scripted_models import ScriptedAPI


@modelapi(name="delayed")
class Delayed(ScriptedAPI):
    """A scripted model that takes 1 to 10 s to reply. The same prompt always takes the same time."""

    async def generate(self, input, tools, tool_choice, config):
        await asyncio.sleep(random.Random(input[0].text).uniform(1, 10))
        return await super().generate(input, tools, tool_choice, config)


@task
def questions(samples):
    dataset = [Sample(f"Question {n}. " * 20, target="scripted" if n % 3 else "other") for n in range(samples)]
    return Task(dataset, scorer=includes())
