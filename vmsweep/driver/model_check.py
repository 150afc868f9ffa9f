"""Find a wrong key, a wrong model name or an empty quota before the sweep starts, for the price of one short call."""

import asyncio

from inspect_ai.model import GenerateConfig

from vmsweep.records import service
from vmsweep.records.errors import InputError
from vmsweep.records.jobs import Recipe
from vmsweep.workers import recipes

SECONDS = 60


async def check(recipe: Recipe) -> None:
    """Raises only for a failure that every episode would share. Anything else is left to the episodes."""
    model = recipes.make_model(recipe, memoize=False)
    if not model.api.api_key_vars:
        return  # not a remote service
    try:
        async with asyncio.timeout(SECONDS), model:
            await model.generate("Say OK.", config=GenerateConfig(max_tokens=16, max_retries=0))
    except Exception as error:
        if reason := service.refusal(recipe.model, model.api.api_key_vars, error):
            raise InputError(reason) from None
        cause: BaseException | None = error
        while cause is not None:
            if type(cause).__name__ == "APIConnectionError":  # OpenAI's or Anthropic's
                raise InputError(
                    f"The service of the model {recipe.model} cannot be reached. Check the network and the base URL."
                ) from None
            cause = cause.__cause__ or cause.__context__
