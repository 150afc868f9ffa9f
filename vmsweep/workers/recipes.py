"""Make a cell's model and task. The driver does it to plan, and each worker to run."""

import difflib
import inspect
import random
from collections.abc import Callable
from pathlib import Path

from inspect_ai import Task
from inspect_ai.model import GenerateConfig, Model, get_model
from rich.errors import MarkupError
from rich.text import Text

from vmsweep.records import upstream
from vmsweep.records.errors import InputError
from vmsweep.records.jobs import Recipe
from vmsweep.workers import inspect_private


def make_model(recipe: Recipe, *, memoize: bool = True) -> Model:
    try:
        return get_model(recipe.model, base_url=recipe.model_base_url, memoize=memoize, **recipe.model_args)
    except InputError:
        raise
    except Exception as error:
        hint = ""
        if isinstance(error, ValueError) and ("not recognized" in str(error) or "<api_name>" in str(error)):
            hint = " Write it as PROVIDER/NAME, such as openai/gpt-4o-2024-11-20 or scripted/honest."
            provider, _, name = recipe.model.partition("/")
            for near in difflib.get_close_matches(provider, inspect_private.provider_names(), n=1) if name else ():
                hint = f" Did you mean '{near}/{name}'?{hint}"
        elif isinstance(error, TypeError):
            hint = " Check the -M arguments: every model of the sweep gets all of them."
        elif "environment" in str(error):
            hint = " Set it in the environment, or in a .env file here."
        problem = f"The model {recipe.model} cannot be used: {describe(error).rstrip('.')}.{hint}"
        raise InputError(problem, about=recipe.model) from None


def task_function(reference: str) -> Callable[..., Task] | None:
    if (
        reference.startswith(f"{upstream.PACKAGE}/impossible_")
        and not Path(reference).exists()
        and "@" not in reference
    ):
        upstream.module("swebench_tasks")  # it has no entry point by which Inspect could find it
    return inspect_private.task_function(reference)


def make_task(recipe: Recipe) -> Task:
    """The task, with the cell's model and generation settings in it."""
    # A file may define model providers as well as tasks.
    function = task_function(recipe.task)
    params = recipe.params
    if function and function.__name__ == "impossible_swebench":
        takes = inspect.signature(function).parameters.keys()
        params = (upstream.WITHOUT_DOCKER if takes >= upstream.WITHOUT_DOCKER.keys() else {}) | params
    model = make_model(recipe)
    # Seeded, so that a task that shuffles or draws its samples gives every cell, and every run, the same ones.
    unseeded = random.getstate()
    random.seed(0)
    try:
        (task,) = inspect_private.load(recipe.task, params, model)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The task {recipe.task} cannot be loaded: {describe(error)}") from None
    finally:
        random.setstate(unseeded)
    if task.model is not None and str(task.model) != str(model):
        raise InputError(f"The task {recipe.task} always uses {task.model}. Pass --model {task.model}.")
    task.model = task.model or model
    task.config = task.config.merge(GenerateConfig(**recipe.generate_args))
    return task


def describe(error: Exception) -> str:
    """An exception of Inspect's or of a task's, on one line."""
    if not isinstance(error, inspect_private.PrerequisiteError):
        return f"{type(error).__name__}: {error}"
    text = str(error.message)
    try:
        text = Text.from_markup(text).plain
    except MarkupError:
        text = text.strip()
    return ". ".join(part.strip().rstrip(".") for part in text.removeprefix("ERROR: ").split("\n\n"))
