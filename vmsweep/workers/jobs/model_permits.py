"""Ask the driver for a permit before each model call, and tell the driver how the service answered.

The driver's permits make limits on connections, and budgets, hold across the cluster.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
from inspect_ai.event import Event, SampleLimitEvent
from inspect_ai.model import ChatMessage, ChatMessageUser, GenerateConfig, Model, ModelAPI, ModelOutput
from rich.text import Text

from vmsweep.common.errors import InputError
from vmsweep.inspect_api import full_context, inspect_private, loading, service_errors
from vmsweep.records.jobs import AttemptStatus, JobResult
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.context import job_context
from vmsweep.workers.context.service_trouble import ServiceTrouble
from vmsweep.workers.jobs import replayed_calls
from vmsweep.workers.jobs.outbox import Outbox

_PERMIT: contextvars.ContextVar["Permit | None"] = contextvars.ContextVar("permit", default=None)
# Inspect's error for a model that the task's own code asks for, when the environment has no key for it.
_NO_KEY = re.compile(r"ERROR: Unable to initialise (.+) client\s+No (.+) defined in the environment")
# An error is recognised in the cause of an episode's failure by this many of its first characters.
ERROR_PREFIX_LENGTH = 80
# A call waits this long after a request to slow down that does not say for how long.
RETRY_SECONDS = 5
# An episode that loses more than this share of its time limit, and then runs out of time, is not scored.
MAX_LOST_SHARE = 0.1

Generate = Callable[..., Awaitable[Any]]


class ModelRefused(Exception):
    """The sweep will make no further call to this model. The driver voids the attempt, even if the task catches it."""


class RequestTooLarge(Exception):
    """The user's account can never send this request. The episode is an error, even if the task catches this."""


class ModelPermits:
    """This holds one worker's permits, and watches every attempt that the worker makes to call a model."""

    def __init__(self, outbox: Outbox, settings: Settings, report_calls: Callable[[], None]) -> None:
        """Take `report_calls`, a function that sends the driver the usage of the current sample's finished calls."""
        self.outbox = outbox
        self.report_calls = report_calls
        self.numbers = itertools.count()
        self.permits: dict[int, Permit] = {}
        self._watched: weakref.WeakSet[ModelAPI] = weakref.WeakSet()
        self._closed_models: dict[str, str] = {}
        # A budget or a limit on connections holds for scripted models too, so then even they must ask.
        limits = (settings.max_connections, settings.token_budget, settings.cost_budget)
        self._always_asks = any(limit is not None for limit in limits)

    def permit(self, model: Model, config: GenerateConfig) -> "Permit | contextlib.nullcontext[None] | None":
        """Return the context in which to make one call, or None if Inspect's own limit is to apply to the call."""
        if replayed_calls.is_replayed():
            return contextlib.nullcontext()
        if str(model).startswith(service_errors.NO_SERVICE) and not self._always_asks and not config.max_connections:
            return None
        self.watch(model)
        return Permit(self, _service(model), config)

    def watch(self, model: Model) -> None:
        """Wrap the provider's `generate`, once, so that each attempt at a call that has a permit is watched."""
        if model.api not in self._watched:
            self._watched.add(model.api)
            vars(model.api)["generate"] = functools.partial(self._attempt, model, model.api.generate)

    def answer(self, number: int, refusal: str | None) -> None:
        """Deliver the driver's answer to the request that has this number. With no refusal, the permit is granted."""
        if (permit := self.permits.get(number)) and not permit.answer.done():
            permit.answer.set_result(refusal)

    def close(self, model: str, reason: str, include_in_flight: bool) -> None:
        """End the calls that wait to retry this model. With `include_in_flight`, also end those awaiting an answer."""
        self._closed_models[model] = reason
        for permit in self.permits.values():
            if permit.model == model and (include_in_flight or permit.has_failed):
                permit.interrupt(reason)

    def check_service(
        self, result: JobResult, trouble: ServiceTrouble, events: Sequence[Event]
    ) -> tuple[AttemptStatus, str] | None:
        """Return a finished job's status and cause, if its score would measure a model's service and not the model.

        If a failed call ended the job, this also makes the service's own answer the result's cause. If a missing key
        ended the job, this has the driver stop the cell, since every further episode would be paid for and then fail.
        """
        if result.status != "done" and result.cause:
            if missing := _NO_KEY.match(result.cause):
                provider, keys = missing[1], Text.from_markup(missing[2]).plain
                reason = f"The task asks for a model of {provider}, which has no key. Set {keys} and run it again."
                self.outbox.push(ModelUnavailable(result.job, provider, reason))
            result.cause = full_context.with_reason(trouble.in_the_services_words(result.cause), events)
        if trouble.too_large:
            return "error", trouble.too_large
        if result.status != "done":
            return None
        # A job can be done despite an outage if the task caught the error, or if a limit ended the wait.
        if outage := trouble.agents_outage or trouble.outage:
            return "retry", f"it ended while {outage}"
        for event in events:
            if isinstance(event, SampleLimitEvent) and event.type == "time" and event.limit:
                end = event.timestamp.timestamp()
                if (lost := trouble.seconds_lost(end - event.limit, end)) > MAX_LOST_SHARE * event.limit:
                    return "retry", f"it ran out of time after losing {lost:.0f} s in waiting for its model's service"
        cause = full_context.invalid_score_cause(events)
        return ("error", cause) if cause else None

    async def _attempt(self, model: Model, generate: Generate, *arguments: Any, **options: Any) -> Any:
        """Make one of Inspect's attempts at a call, and act on the errors that Inspect would handle wrongly."""
        if str(model).startswith(service_errors.NO_SERVICE) and not _PERMIT.get():
            return await generate(*arguments, **options)
        try:
            loading.require_sendable_key(model)
        except InputError as problem:
            raise self._refuse(model, str(problem)) from None
        while True:
            if permit := _PERMIT.get():
                permit.attempt_began = time.time()
            try:
                result = await generate(*arguments, **options)
            except Exception as error:
                if (result := full_context.as_output(model, error)) is None:
                    if await self._handle_error(model, generate, error):
                        continue
                    raise
            # A provider may return its error, together with the request that caused it.
            output = result[0] if isinstance(result, tuple) else result
            if isinstance(output, Exception):
                if (refusal := full_context.as_output(model, output)) is None:
                    if await self._handle_error(model, generate, output):
                        continue
                    return result
                output, result = refusal, (refusal, result[1])
            if permit:
                permit.succeeded = True  # Even a full context is an answer from a service that works.
            self._note_answer(model, options["input"] if "input" in options else arguments[0], output)
            return result

    def _note_answer(self, model: Model, conversation: list[ChatMessage], output: ModelOutput) -> None:
        """Clear the text of a reply that reports a full context, and stop an agent that ignores such replies."""
        full_context.clear_refusal_text(output)
        _current_trouble().overflow.note(model, conversation, output)

    async def _handle_error(self, model: Model, generate: Generate, error: Exception) -> bool:
        """Record a failed attempt, and raise if the call can never succeed.

        Return True if the attempt is to be made again now, and False if Inspect is to handle the error.
        """
        service_error = service_errors.classify(error)
        reason = service_error.refusal(_service(model), model.api.api_key_vars)
        # These answers may be about one prompt, and may quote its words. That must not stop every run of the sweep.
        may_be_about_prompt = service_error.status in (400, 403, 404) and service_error.meaning != "no_tools"
        if reason and may_be_about_prompt and await _answers_trivial_prompt(generate):
            reason = None
        reason = reason or self._closed_models.get(_service(model))
        if reason:
            raise self._refuse(model, reason) from None
        if permit := _PERMIT.get():
            permit.fail(service_error)
        line = f"the call to {model} failed: {service_error.summary}"
        _current_trouble().failure = str(error)[:ERROR_PREFIX_LENGTH] or repr(error), line
        is_retried = bool(model.api.should_retry(error))
        if is_retried or service_error.meaning == "slow_down":
            _current_trouble().outage = f"the service of {model} was failing ({service_error.summary})"
        if service_error.meaning == "too_large":
            cause = f"one request is larger than the account's limits allow ({service_error.summary})"
            _current_trouble().too_large = cause
            raise RequestTooLarge(cause) from None
        if service_error.meaning == "slow_down" and not is_retried:
            with inspect_private.sample_wait():
                await asyncio.sleep(service_error.retry_seconds or RETRY_SECONDS)
            return True
        return False

    def _refuse(self, model: Model, reason: str) -> ModelRefused:
        """Tell the driver that the model is unavailable, and return the exception for the caller to raise."""
        self.outbox.push(ModelUnavailable(job_context.current_id(), _service(model), reason))
        return ModelRefused(reason)


def _service(model: Model) -> str:
    """Return the name by which the driver knows the service that the current job calls through this model."""
    context = job_context.current()
    return context.job.spec.service_of(str(model), model.explicit_base_url) if context else str(model)


def _current_trouble() -> ServiceTrouble:
    """Return the current job's record. A call that belongs to no job gets one that nobody reads."""
    context = job_context.current()
    return context.trouble if context else ServiceTrouble()


async def _answers_trivial_prompt(generate: Generate) -> bool:
    """Tell whether the service answers a harmless prompt, which shows that the key and the model's name work."""
    try:
        result = await generate([ChatMessageUser(content="Say OK.")], [], "none", GenerateConfig(max_tokens=16))
    except Exception:
        return False
    return not (isinstance(result, tuple) and isinstance(result[0], Exception))


class Permit:
    """A permit from the driver covers one call. It is held through the call's retries, as Inspect's connections are."""

    def __init__(self, owner: ModelPermits, model: str, config: GenerateConfig) -> None:
        self.model = model
        self.succeeded = False
        self.has_failed = False
        """This is true once any attempt has failed, even if a later one succeeds."""
        self.answer: asyncio.Future[str | None] = asyncio.Future()
        """The driver answers with its reason to refuse the permit, or with None to grant it."""
        self.attempt_began: float | None = None
        """This is the start time of the attempt that is under way or has succeeded."""
        self._owner = owner
        self._config = config
        self._job = job_context.current_id()
        self._trouble = _current_trouble()
        self._number = -1  # The permit gets its number when it is requested.
        self._requested_at = 0.0
        self._scope: anyio.CancelScope | None = None
        self._interruption: str | None = None

    async def __aenter__(self) -> None:
        self._number = next(self._owner.numbers)
        self.answer = asyncio.Future()
        self._owner.permits[self._number] = self
        self._owner.outbox.push(
            PermitRequest(self._number, self._job, self.model, self._config.max_connections, bool(self._config.batch))
        )
        self._requested_at = time.time()
        try:
            if refusal := await self.answer:
                raise ModelRefused(refusal)
        except BaseException:
            self._release(succeeded=False)
            raise
        _PERMIT.set(self)
        # Inspect sleeps for up to half an hour between attempts. Cancelling this scope is what ends such a sleep.
        self._scope = anyio.CancelScope().__enter__()

    async def __aexit__(self, *_: object) -> None:
        if self.succeeded:
            trouble = self._trouble
            trouble.outage = None
            if self.has_failed:  # The failure has passed, so it explains no later error.
                trouble.failure = None
            # Inspect's own events arrive late. The driver must know what this call cost before it permits the next.
            self._owner.report_calls()
        # A call that made no attempt was answered from Inspect's cache. It must not count as one with no answer.
        was_cached = self.attempt_began is None and not self.has_failed
        self._release(succeeded=self.succeeded or was_cached)
        if self._scope:
            self._scope.__exit__(None, None, None)
            self._scope = None
        if self._interruption and not self.succeeded:
            self._owner.outbox.push(ModelUnavailable(self._job, self.model, self._interruption))
            raise ModelRefused(self._interruption)

    def fail(self, error: service_errors.ServiceError) -> None:
        """Tell the driver that one attempt has failed. The permit is kept for the next attempt."""
        self.has_failed = True
        self.attempt_began = None
        self._owner.outbox.push(CallFailed(self._number, error.summary, error.meaning == "slow_down"))

    def interrupt(self, reason: str) -> None:
        """Cancel the call if it is under way, so that it raises `ModelRefused` with this reason."""
        if self._scope and not self.succeeded:
            self._interruption = reason
            self._scope.cancel()

    def _release(self, succeeded: bool) -> None:
        del self._owner.permits[self._number]
        self._trouble.waits.append((self._requested_at, self.attempt_began or time.time()))
        self._owner.outbox.push(PermitRelease(self._number, succeeded))
