"""Every private name of Inspect that vmsweep uses, for what no public one does.

Inspect's version is pinned, and tests/workers/test_inspect_private.py fails when one of these moves.
"""

import contextvars
import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, cast

import zstandard
from inspect_ai import Task
from inspect_ai._eval.loader import load_file_tasks, load_tasks, resolve_task_sandbox
from inspect_ai._eval.task.images import capture_task_input_media, materialize_sample_input
from inspect_ai._eval.task.results import eval_results
from inspect_ai._eval.task.sandbox import resolve_sandbox
from inspect_ai._eval.task.util import slice_dataset, task_run_dir
from inspect_ai._util.config import parse_cli_args
from inspect_ai._util.constants import get_deserializing_context
from inspect_ai._util.error import PrerequisiteError
from inspect_ai._util.json import to_json_safe
from inspect_ai._util.registry import registry_find, registry_lookup, registry_unqualified_name
from inspect_ai._util.working import sample_wait
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalResults, EvalSample, EvalSampleReductions, condense_sample
from inspect_ai.log._condense import condensed_sample_summary
from inspect_ai.model import GenerateConfig, Model
from inspect_ai.model._model import _held_connection_slot, init_active_model
from inspect_ai.scorer import SampleScore, Scorer
from inspect_ai.scorer._scorer import scorer_metrics, unique_scorer_name
from inspect_ai.util import SandboxEnvironment
from inspect_ai.util._sandbox._cli import SANDBOX_TOOLS_DIR

__all__ = [
    "SANDBOX_TOOLS_DIR",
    "PrerequisiteError",
    "condensed_sample_summary",
    "get_deserializing_context",
    "parse_cli_args",
    "resolve_sandbox",
    "resolve_task_sandbox",
    "sample_wait",
    "slice_dataset",
    "task_run_dir",
    "to_json_safe",
]


def task_function(reference: str) -> Callable[..., Task] | None:
    """The `@task` function behind `name`, `package/name` or `file.py@name`."""
    file, at, name = reference.rpartition("@")
    if at:
        load_file_tasks(Path(file).absolute())
    return cast(Callable[..., Task] | None, registry_lookup("task", name))


def provider_names() -> list[str]:
    return [registry_unqualified_name(each) for each in registry_find(lambda info: info.type == "modelapi")]


def load(reference: str, params: dict[str, Any], model: Model) -> list[Task]:
    """Make tasks as `inspect eval` does, where a task's function may already call `get_model()`."""

    def with_model() -> list[Task]:
        init_active_model(model, GenerateConfig())
        return load_tasks([reference], params)

    return contextvars.copy_context().run(with_model)


async def with_media_inline(sample: Sample) -> Sample:
    """Inspect reads the media files of a data set's samples, but not of those added to a running task."""
    return await materialize_sample_input(sample, capture_task_input_media([sample]))


def sandbox_is_set_up(sandbox: SandboxEnvironment) -> bool:
    """Inspect's last step in setting up a sandbox, after the sample's files and script, is to probe for root."""
    return sandbox._root_access is not None


def pack(sample: EvalSample) -> bytes:
    return zstandard.compress(to_json_safe(condense_sample(sample), indent=None))


def unpack(data: bytes) -> EvalSample:
    return EvalSample.model_validate(json.loads(zstandard.decompress(data)), context=get_deserializing_context())


def score_names(scorers: list[Scorer]) -> dict[str, str]:
    """The key of each scorer's score in a sample, to the scorer's own name."""
    names: dict[str, str] = {}
    for scorer in scorers:
        names[unique_scorer_name(scorer, list(names))] = registry_unqualified_name(scorer)
    return names


def metric_keys(scorer: Scorer) -> list[str]:
    """The keys that a scorer's metrics are declared for, if its values are dictionaries."""
    declared = scorer_metrics(scorer)
    groups = [declared] if isinstance(declared, dict) else declared
    return [key for group in groups if isinstance(group, dict) for key in group]


def metrics(
    task: Task, scores: list[dict[str, SampleScore]], planned: int, completed: int
) -> tuple[EvalResults, list[EvalSampleReductions] | None]:
    """Reduce and aggregate by the very call that ends a plain eval."""
    return eval_results(
        samples=planned,
        scores=scores,
        reducers=task.epochs_reducer,
        scorers=task.scorer,
        metrics=task.metrics,
        scorer_names=list(score_names(task.scorer or [])),
        completed_samples=completed,
        headline_metric=task.headline_metric,
    )


def replace_connections(permit: Callable[[Model, GenerateConfig], AbstractAsyncContextManager[None] | None]) -> None:
    """Let `permit` stand in for Inspect's limit on connections, which holds for one process only. It may decline."""
    own = Model._connection_concurrency

    def connection(model: Model, config: GenerateConfig) -> Any:
        ours = permit(model, config)
        return _held_connection_slot(ours) if ours else own(model, config)

    Model._connection_concurrency = connection  # type: ignore[method-assign,assignment]
