"""Make each model call wait for the driver's leave, and tell the driver how the service answered."""

import asyncio
import contextvars
import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from inspect_ai.model import ChatMessageUser, GenerateConfig, Model

from vmsweep.records import service
from vmsweep.records.service import Ask, Refused, Release, Throttled
from vmsweep.workers.outbox import Outbox

JOB: contextvars.ContextVar[int | None] = contextvars.ContextVar("job", default=None)
_PERMIT: contextvars.ContextVar[int | None] = contextvars.ContextVar("permit", default=None)
_NO_SERVICE = ("scripted/", "mockllm/", "none/")

Generate = Callable[..., Awaitable[Any]]


class ModelRefused(Exception):
    """The driver voids the attempt, whether or not the task lets this through."""


class Connections:
    def __init__(self, outbox: Outbox, limited: bool) -> None:
        """`limited`: the sweep has a limit of its own."""
        self.outbox = outbox
        self.numbers = itertools.count()
        self.waiting: dict[int, asyncio.Future[str | None]] = {}
        self._limited = limited

    def permit(self, model: Model, config: GenerateConfig) -> "Permit | None":
        if str(model).startswith(_NO_SERVICE) and not self._limited and not config.max_connections:
            return None
        if "generate" not in vars(model.api):
            vars(model.api)["generate"] = functools.partial(self._generate, model, model.api.generate)
        return Permit(self, str(model), config.max_connections)

    def answer(self, permit: int, refusal: str | None) -> None:
        if (waiter := self.waiting.get(permit)) and not waiter.done():
            waiter.set_result(refusal)

    async def _generate(self, model: Model, generate: Generate, *arguments: Any, **options: Any) -> Any:
        """One attempt at a call. Inspect would try an empty quota for ever, and make a bad key each sample's error."""
        try:
            result = await generate(*arguments, **options)
        except Exception as error:
            await self._failed(model, generate, error)
            raise
        if isinstance(result, tuple) and isinstance(result[0], Exception):
            await self._failed(model, generate, result[0])
        return result

    async def _failed(self, model: Model, generate: Generate, error: Exception) -> None:
        reason, status = service.refusal(str(model), model.api.api_key_vars, error), service.status_of(error)
        # Some services give these for one prompt, which must not stop every run of the sweep.
        if reason and not (status in (403, 404) and await _answers(generate)):
            self.outbox.push(Refused(JOB.get(), str(model), reason))
            raise ModelRefused(reason) from None
        if status == 429 and (permit := _PERMIT.get()) is not None:
            self.outbox.push(Throttled(permit))


async def _answers(generate: Generate) -> bool:
    try:
        result = await generate([ChatMessageUser(content="Say OK.")], [], "none", GenerateConfig(max_tokens=16))
    except Exception:
        return False
    return not (isinstance(result, tuple) and isinstance(result[0], Exception))


class Permit:
    """It is held through a call's retries, as Inspect's own connections are."""

    def __init__(self, connections: Connections, model: str, most: int | None) -> None:
        self._connections = connections
        self._model = model
        self._most = most
        self._number = -1

    async def __aenter__(self) -> None:
        connections = self._connections
        self._number = next(connections.numbers)
        answer = connections.waiting[self._number] = asyncio.Future()
        connections.outbox.push(Ask(self._number, JOB.get(), self._model, self._most))
        try:
            if refusal := await answer:
                raise ModelRefused(refusal)
        except BaseException:
            await self.__aexit__()
            raise
        finally:
            del connections.waiting[self._number]
        _PERMIT.set(self._number)

    async def __aexit__(self, *_: object) -> None:
        self._connections.outbox.push(Release(self._number))
