"""Gather every private name of Inspect that vmsweep uses. Each does something that no public name does.

Any release of Inspect may move one of these names. So they are imported by feature, and one that is missing disables
only the functions of its feature, with a message that names it. `version_check.py` checks how the names behave.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import json
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, cast, get_args

import click
import zstandard
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.event import Event, ModelEvent
from inspect_ai.log import (
    EvalError,
    EvalResults,
    EvalSample,
    EvalSampleReductions,
    EvalSpec,
    Transcript,
    condense_sample,
    transcript,
)
from inspect_ai.model import ChatMessage, GenerateConfig, Model, ModelInfo, ModelOutput, ModelUsage, model_roles
from inspect_ai.scorer import SampleScore, Scorer, Target
from inspect_ai.solver import Plan, Solver, SolverSpec, TaskState
from inspect_ai.util import Limit, SandboxEnvironment, SandboxEnvironmentLimits

from vmsweep.common import secrets
from vmsweep.common.errors import InputError

TESTED_VERSIONS = ("0.3.298",)
"""The versions of Inspect with which the whole test suite has passed, the newest last."""

Feature = Literal["reading", "writing", "planning", "episodes", "sandbox", "rescoring", "options"]
_PURPOSES: dict[Feature, str] = {
    "reading": "read a sweep's logs",
    "writing": "write a sweep's logs",
    "planning": "load tasks",
    "episodes": "run episodes",
    "sandbox": "serve Inspect's sandboxes",
    "rescoring": "add a scorer to a sweep",
    "options": "take the options of `inspect eval`",
}
_missing: dict[Feature, str] = {}
P = ParamSpec("P")
T = TypeVar("T")
Roles = Mapping[str, Model | Sequence[Model]]


class Unsupported(InputError):
    """The installed version of Inspect has changed something that one feature depends on."""

    @classmethod
    def of(cls, feature: Feature, cause: str) -> "Unsupported":
        return cls(
            f"vmsweep cannot {_PURPOSES[feature]} with Inspect {version('inspect-ai')}: {cause.rstrip('.')}. "
            f"Upgrade vmsweep, or go back to a tested version: pip install inspect-ai=={TESTED_VERSIONS[-1]}"
        )


def require(feature: Feature) -> None:
    """Raise `Unsupported` if Inspect lacks one of the feature's names."""
    if feature in _missing:
        raise Unsupported.of(feature, _missing[feature])


@contextlib.contextmanager
def _importing(feature: Feature) -> Iterator[None]:
    """Note a failed import against the feature that needs it, and do not raise."""
    try:
        yield
    except ImportError as error:
        _missing[feature] = str(error).partition(" (/")[0]  # The rest is the path of the module's file.


def _needs(feature: Feature) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that makes a function raise `Unsupported` if Inspect lacks one of the feature's names."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def checked(*arguments: P.args, **options: P.kwargs) -> T:
            require(feature)
            return function(*arguments, **options)

        return checked

    return decorate


with _importing("reading"):
    from inspect_ai._util.constants import get_deserializing_context
    from inspect_ai._util.json import to_json_safe as _to_json_safe
    from inspect_ai.scorer._scorer import unique_scorer_name

with _importing("writing"):
    from inspect_ai._eval.task.log import resolve_eval_scorers
    from inspect_ai._eval.task.results import eval_results
    from inspect_ai.log._condense import condensed_sample_summary
    from inspect_ai.scorer._scorer import as_scorer_spec

with _importing("planning"):
    from inspect_ai._eval.loader import load_file_tasks, load_tasks, resolve_task_sandbox, solver_from_spec
    from inspect_ai._eval.task.sandbox import resolve_sandbox
    from inspect_ai._eval.task.util import slice_dataset, task_run_dir
    from inspect_ai._util.registry import registry_find, registry_lookup, registry_unqualified_name
    from inspect_ai.model._model import init_active_model, init_model_roles
    from inspect_ai.model._model_info import _get_model_info_direct
    from inspect_ai.model._util import resolve_model_roles

with _importing("episodes"):
    from inspect_ai._eval.task.images import capture_task_input_media, materialize_sample_input
    from inspect_ai._util.working import sample_wait, sample_working_time
    from inspect_ai.log._samples import _active_model_event
    from inspect_ai.model._assistant_internal import dump_sample_assistant_internal, init_sample_assistant_internal
    from inspect_ai.model._model import _held_connection_slot, collapse_consecutive_messages_for_api
    from inspect_ai.util._limit import _root_to_leaf, time_limit_tree, working_limit_tree

with _importing("sandbox"):
    from inspect_ai._eval.task import run as task_run
    from inspect_ai._eval.task.run import create_eval_sample as _create_eval_sample
    from inspect_ai.log._samples import sample_active
    from inspect_ai.solver._task_state import sample_state
    from inspect_ai.tool._sandbox_tools_utils.sandbox import sandbox_with_injected_tools
    from inspect_ai.util._sandbox._cli import SANDBOX_CLI, SANDBOX_TOOLS_DIR
    from inspect_ai.util._sandbox._json_rpc_transport import _JSON_RPC_RESPONSE_MAX_BYTES_ENV
    from inspect_ai.util._sandbox.service import SERVICES_DIR

with _importing("rescoring"):
    from inspect_ai._eval.loader import scorer_from_spec
    from inspect_ai._eval.score import task_state_from_sample
    from inspect_ai.model._model import init_sample_model_data, sample_model_usage
    from inspect_ai.scorer._scorer import ScorerSpec
    from inspect_ai.solver._task_state import set_sample_state
    from inspect_ai.util._sandbox.context import sandbox_environments_context_var, sandbox_with_environments_context_var

# Other modules use these names as Inspect defines them.
__all__ = [
    "SANDBOX_CLI",
    "SANDBOX_TOOLS_DIR",
    "SERVICES_DIR",
    "EvalScorer",
    "PrerequisiteError",
    "collapse_consecutive_messages_for_api",
    "condensed_sample_summary",
    "dump_sample_assistant_internal",
    "get_deserializing_context",
    "init_sample_assistant_internal",
    "resolve_sandbox",
    "resolve_task_sandbox",
    "sample_state",
    "sample_wait",
    "sample_working_time",
    "slice_dataset",
    "task_run_dir",
    "unique_scorer_name",
]
_FEATURE_OF: dict[str, Feature] = {
    "SANDBOX_CLI": "sandbox",
    "SANDBOX_TOOLS_DIR": "sandbox",
    "SERVICES_DIR": "sandbox",
    "collapse_consecutive_messages_for_api": "episodes",
    "condensed_sample_summary": "writing",
    "dump_sample_assistant_internal": "episodes",
    "init_sample_assistant_internal": "episodes",
    "sample_working_time": "episodes",
    "get_deserializing_context": "reading",
    "resolve_sandbox": "planning",
    "resolve_task_sandbox": "planning",
    "sample_state": "sandbox",
    "sample_wait": "episodes",
    "slice_dataset": "planning",
    "task_run_dir": "planning",
    "unique_scorer_name": "reading",
}

if TYPE_CHECKING:
    from inspect_ai._util.error import PrerequisiteError
    from inspect_ai.log._log import EvalScorer
else:
    # Every command needs these two classes, so neither may depend on where Inspect keeps it.
    (EvalScorer,) = get_args(get_args(EvalSpec.model_fields["scorers"].annotation)[0])
    try:
        from inspect_ai._util.error import PrerequisiteError
    except ImportError:

        class PrerequisiteError(Exception):
            """Inspect shows this error with a traceback, which it leaves out for its own class."""

            def __init__(self, message: str) -> None:
                super().__init__(message)
                self.message = message

    def __getattr__(name: str) -> Any:
        """Raise `Unsupported` for a name whose import has failed. Python calls this for any name the module lacks."""
        if name in _FEATURE_OF:
            require(_FEATURE_OF[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@_needs("reading")
def to_json_safe(value: object, indent: int | None = None) -> bytes:
    """Write a value as Inspect writes it into a log, but with no key in it."""
    return secrets.redact_json(_to_json_safe(value, indent=indent))


@_needs("reading")
def to_json_with_keys(value: object) -> bytes:
    """Write a value exactly as Inspect writes it into a log. The result may hold a key, so never store it as it is."""
    return _to_json_safe(value, indent=None)


@_needs("planning")
def is_inspects_solver(name: str) -> bool:
    """Tell whether a step in a log's plan is one of Inspect's own solvers or agents."""
    return any(registry_lookup(kind, f"inspect_ai/{name}") for kind in ("solver", "agent"))


@_needs("planning")
def task_function(reference: str) -> Callable[..., Task] | None:
    """Return the `@task` function behind `name`, `package/name` or `file.py@name`."""
    file, at, name = reference.rpartition("@")
    if at:
        load_file_tasks(Path(file).absolute())
    return cast(Callable[..., Task] | None, registry_lookup("task", name))


@_needs("planning")
def task_names(package: str) -> list[str]:
    """List the tasks that a package has registered, each as `package/name`."""
    found = registry_find(lambda info: info.type == "task" and info.name.startswith(f"{package}/"))
    return [f"{package}/{registry_unqualified_name(each)}" for each in found]


@_needs("planning")
def provider_names() -> list[str]:
    return [registry_unqualified_name(each) for each in registry_find(lambda info: info.type == "modelapi")]


@_needs("planning")
def scorer_function(name: str) -> Callable[..., Scorer] | None:
    return cast(Callable[..., Scorer] | None, registry_lookup("scorer", name))


@_needs("planning")
@_needs("rescoring")
def load_scorer(reference: str, arguments: dict[str, Any], model: Model, roles: Roles) -> Scorer:
    """Make a scorer as `inspect score` does."""
    return _with_models(model, roles, lambda: scorer_from_spec(ScorerSpec(scorer=reference), None, **arguments))


@_needs("writing")
def describe_scorer(scorer: Scorer) -> EvalScorer:
    """Describe a scorer as a log's header lists it."""
    return (resolve_eval_scorers([as_scorer_spec(scorer)]) or [])[0]


@_needs("rescoring")
def enter_sample(sample: EvalSample, played_by: str, model: Model) -> tuple[TaskState, Target, dict[str, ModelUsage]]:
    """Give this context the sample's store and transcript. The dictionary returned collects later calls' usage."""
    entered = task_state_from_sample(
        sample, model=model, model_name=played_by, model_roles=model_roles(), append_scores=True
    )
    init_sample_model_data()
    set_sample_state(entered.state)
    return entered.state, entered.target, sample_model_usage()


@_needs("rescoring")
def record(event: Event) -> None:
    """Add an event to the current sample's transcript."""
    transcript()._event(event)


def replace_input(state: TaskState, text: str) -> None:
    """Change what a state gives as its `input`, for which Inspect has no setter. The logged sample keeps its own."""
    state._input = text


_withdrawn = weakref.WeakKeyDictionary[Transcript, str]()


@_needs("sandbox")
def withdraw_scores(sample_transcript: Transcript, cause: str) -> None:
    """Make the sample that has this transcript an error with no score, whatever its scorers have given or will give.

    Inspect keeps the scores of a sample that fails after they were given, and counts them in its metrics.
    """
    _withdrawn[sample_transcript] = cause
    task_run.create_eval_sample = _create_without_withdrawn_scores


def _create_without_withdrawn_scores(*arguments: Any, **options: Any) -> EvalSample:
    if cause := _withdrawn.get(transcript()):
        options["scores"].clear()  # Inspect passes this same dictionary on to the metrics.
        # With --no-sandbox-cleanup the sandbox is never closed, so it has had no chance to raise an error.
        options["error"] = options["error"] or EvalError(message=cause, traceback=cause, traceback_ansi=cause)
    return _create_eval_sample(*arguments, **options)


@_needs("rescoring")
def watch_for_sandbox(asked: Callable[[], None]) -> None:
    """Call `asked` at each look for a sandbox, which this context lacks. A scorer may swallow the exception."""

    class Absent(dict[str, SandboxEnvironment]):
        def __bool__(self, *_: object) -> Any:
            asked()
            raise ProcessLookupError("This scorer is being tried without a sandbox.")

        get = values = __bool__

    sandbox_environments_context_var.set(Absent())
    sandbox_with_environments_context_var.set({})


@_needs("planning")
def load(reference: str, params: dict[str, Any], model: Model, roles: Roles) -> list[Task]:
    """Make tasks as `inspect eval` does."""
    return _with_models(model, roles, lambda: load_tasks([reference], params))


@_needs("planning")
def load_solver(reference: str, arguments: dict[str, Any], model: Model, roles: Roles) -> Solver:
    """Make a solver as `inspect eval --solver` does."""
    return _with_models(model, roles, lambda: solver_from_spec(SolverSpec(reference, arguments, arguments)))


@_needs("planning")
def solver_defaults(name: str) -> dict[str, Any]:
    """Return the defaults of the parameters of a registered solver or agent."""
    function: Any = registry_lookup("solver", name) or registry_lookup("agent", name)
    parameters = inspect.signature(function).parameters.values() if function else ()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _with_models(model: Model, roles: Roles, make: Callable[[], T]) -> T:
    """Call the user's function that makes a task, solver or scorer. It may already call `get_model()`."""

    def in_context() -> T:
        init_active_model(model, GenerateConfig())
        init_model_roles(resolve_model_roles(roles) or {})
        return make()

    return contextvars.copy_context().run(in_context)


@_needs("planning")
def known_model(name: str) -> ModelInfo | None:
    """Return what Inspect knows of a model. The public function may make the model, which can load its weights."""
    return _get_model_info_direct(name)


@functools.cache
def remember_task_packages() -> None:
    """Make Inspect look up a task's package once, and not for each log. In an editable install that takes a second."""
    with contextlib.suppress(ImportError, AttributeError):  # Without this, planning is only slower.
        from inspect_ai._eval.task import log

        log.resolve_task_distribution = functools.cache(log.resolve_task_distribution)


def command_options(command: Literal["eval", "score"]) -> list[click.Option]:
    """Return the options of `inspect eval` or of `inspect score`, which only the command line imports."""
    with _importing("options"):
        from inspect_ai._cli.eval import eval_command
        from inspect_ai._cli.score import score_command
    require("options")
    parameters = (eval_command if command == "eval" else score_command).params
    return [each for each in parameters if isinstance(each, click.Option)]


def generation_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Parse the values of flags such as --stop-seqs and --cache as Inspect does, and return them as plain data."""
    with _importing("options"):
        from inspect_ai._util.generate_config_args import config_from_locals
    require("options")
    return GenerateConfig(**config_from_locals(flags)).model_dump(exclude_unset=True, exclude_none=True, by_alias=True)


@_needs("planning")
def policy(kind: Literal["approval", "review"], config: dict[str, Any]) -> Any:
    """Return the contents of a policy's file in the form that a task takes."""
    with _importing("options"):
        from inspect_ai.approval._policy import ApprovalPolicyConfig
        from inspect_ai.review._policy import ReviewPolicyConfig
    require("options")
    return (ApprovalPolicyConfig if kind == "approval" else ReviewPolicyConfig).model_validate(copy.deepcopy(config))


@_needs("episodes")
async def with_media_inline(sample: Sample) -> Sample:
    """Return the sample with the contents of its media files in it.

    Inspect reads the media files of a data set's samples, but not those of samples that are added to a running task.
    """
    return await materialize_sample_input(sample, capture_task_input_media([sample]))


@_needs("sandbox")
def sandbox_is_set_up(sandbox: SandboxEnvironment) -> bool:
    """Tell whether Inspect has finished setting up a sandbox.

    Its last step, after the sample's files and script, is to probe for root access.
    """
    return sandbox._root_access is not None


@_needs("sandbox")
def sample_is_starting() -> bool:
    """Tell whether Inspect is preparing a sample, and has not yet run any of its solvers."""
    sample = sample_active()
    return sample is not None and sample.started is None


def running_plan() -> Plan | None:
    """Return the solvers of the sample that Inspect is setting up, or None if they cannot be found.

    Inspect tells a sandbox provider nothing of them, so they are taken from the function that runs the sample.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_runner = frame.f_globals.get("__name__") == "inspect_ai._eval.task.run"
        if is_runner and isinstance(plan := frame.f_locals.get("plan"), Plan):
            return plan
    return None


@_needs("sandbox")
async def install_sandbox_tools(sandbox: SandboxEnvironment) -> tuple[str | None, dict[str, str]]:
    """Install and start Inspect's sandbox tools. Return the user and the variables with which Inspect calls them."""
    await sandbox_with_injected_tools(sandbox=sandbox)
    return sandbox._tools_user, {_JSON_RPC_RESPONSE_MAX_BYTES_ENV: str(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)}


def pack(sample: EvalSample) -> bytes:
    """Serialise and compress a sample, with any API key redacted. `unpack` reads the result."""
    return zstandard.compress(to_json_safe(condense_sample(sample), indent=None))


@_needs("reading")
def unpack(data: bytes) -> EvalSample:
    return EvalSample.model_validate(json.loads(zstandard.decompress(data)), context=get_deserializing_context())


@_needs("reading")
def score_names(scorers: list[EvalScorer] | None) -> dict[str, EvalScorer]:
    """Return the scorers of a log's header, each by the key of its score in a sample."""
    names: dict[str, EvalScorer] = {}
    for scorer in scorers or []:
        names[scorer.score_name or unique_scorer_name(scorer.name.rpartition("/")[2], list(names))] = scorer
    return names


@_needs("writing")
def metrics(
    task: Task, names: list[str], scores: list[dict[str, SampleScore]], planned: int, completed: int
) -> tuple[EvalResults, list[EvalSampleReductions] | None]:
    """Reduce the epochs and compute the metrics, with the same call that ends a plain eval."""
    return eval_results(
        samples=planned,
        scores=scores,
        reducers=task.epochs_reducer,
        scorers=task.scorer,
        metrics=task.metrics,
        scorer_names=names,
        completed_samples=completed,
        headline_metric=task.headline_metric,
    )


@_needs("episodes")
def replace_connections(
    permit: Callable[[Model, GenerateConfig], AbstractAsyncContextManager[None] | None],
    around: Callable[[AbstractAsyncContextManager[Any]], AbstractAsyncContextManager[Any]],
) -> None:
    """Let `permit` stand in for Inspect's limit on connections, which holds for one process only.

    If `permit` returns None, Inspect's own limit applies to the call. `around` wraps the connection in either case.
    """
    own = Model._connection_concurrency

    def connection(model: Model, config: GenerateConfig) -> Any:
        ours = permit(model, config)
        return around(_held_connection_slot(ours) if ours else own(model, config))

    Model._connection_concurrency = connection  # type: ignore[method-assign,assignment]


def mark_as_rejection(output: ModelOutput) -> None:
    """Tell Inspect that the service refused the request unread. A cost limit fails on any other reply with no usage."""
    output._rejection = True


def is_rejection(output: ModelOutput) -> bool:
    return output._rejection


SendRequest = Callable[[list[ChatMessage], bool], Awaitable[ModelOutput]]
"""This lets Inspect go on with a request that has these messages. The switch allows it to use its cache."""


@_needs("episodes")
def intercept_requests(around: Callable[[Model, list[ChatMessage], bool, SendRequest], Awaitable[ModelOutput]]) -> None:
    """Pass each request to `around`, with its messages as the provider is to get them, and whether it offers tools."""
    own = Model._generate_prepared

    async def generate(model: Model, prepared: Any, config: GenerateConfig, cache: Any, *others: Any) -> ModelOutput:
        async def send(messages: list[ChatMessage], may_use_cache: bool) -> ModelOutput:
            return await own(model, prepared._replace(input=messages), config, may_use_cache and cache, *others)

        return await around(model, prepared.input, bool(prepared.tools), send)

    Model._generate_prepared = generate  # type: ignore[method-assign,assignment]


@_needs("episodes")
def event_of_running_call() -> ModelEvent | None:
    """Return the event that Inspect has made for the call which a provider is serving in this context."""
    return _active_model_event.get()


@_needs("sandbox")
def sample_stopper() -> Callable[[], None]:
    """Return a function that ends the current sample as an error, from any task and whatever its solver catches."""
    sample = sample_active()
    return functools.partial(sample.interrupt, "error") if sample else lambda: None


def preload() -> None:
    """Import what Inspect otherwise imports only when an eval, and then its first sample, starts."""
    with contextlib.suppress(ImportError, NameError):  # This only saves time, so any release of Inspect may lack it.
        from inspect_ai._util.entrypoints import ensure_entry_points

        ensure_entry_points()
        init_sample_assistant_internal()
        from inspect_ai.agent._acp import connection, event_mapping  # noqa: F401


@_needs("episodes")
def running_clocks() -> tuple[list[Limit], list[Limit]]:
    """Return the limits on time, and those on working time, under which this context runs."""
    return [*_root_to_leaf(time_limit_tree.get())], [*_root_to_leaf(working_limit_tree.get())]


def advance_clock(limit: Any, seconds: float) -> None:
    """Count these seconds against a limit on time or on working time. A negative number gives time back."""
    if hasattr(limit, "_prior_usage"):
        limit._prior_usage += seconds
    else:
        limit._start_time -= seconds
        limit._refresh_deadline()
