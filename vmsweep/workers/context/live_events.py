"""Turn a running sample's transcript into live events."""

from collections.abc import Iterable, Iterator

from inspect_ai.event import ModelEvent
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ModelUsage

from vmsweep.records.events import Event

MAX_TEXT = 100_000  # characters of one chat turn; the log has all of it


def tokens(usages: dict[str, ModelUsage]) -> tuple[int, int]:
    """Input and output, over all models."""
    return sum(map(input_tokens, usages.values())), sum(usage.output_tokens for usage in usages.values())


def input_tokens(usage: ModelUsage) -> int:
    """Inspect counts cached input apart."""
    return usage.input_tokens + (usage.input_tokens_cache_read or 0) + (usage.input_tokens_cache_write or 0)


class Narrator:
    """One job's events. Each chat turn is told once, though every model call repeats them all."""

    def __init__(self, job: int) -> None:
        self._job = job
        self._told: set[str | None] = set()

    def model_call(self, call: ModelEvent) -> Iterator[Event]:
        if call.uuid in self._told:
            return  # Inspect sends an event again each time that it adds to it
        self._told.add(call.uuid)
        yield from self.turns(call.input)
        usage = (call.output.usage if call.cache != "read" else None) or ModelUsage()
        fields = {
            "model": call.model,
            "tokens_input": input_tokens(usage),
            "tokens_output": usage.output_tokens,
            "tokens_cache_read": usage.input_tokens_cache_read or 0,
            "tokens_cache_write": usage.input_tokens_cache_write or 0,
            "seconds": call.working_time,
            "error": call.error,
        }
        yield Event("llm.call", fields, self._job)
        if call.error is None:
            yield from self.turns(choice.message for choice in call.output.choices[:1])

    def turns(self, messages: Iterable[ChatMessage]) -> Iterator[Event]:
        for message in messages:
            if message.id in self._told:
                continue
            self._told.add(message.id)
            calls = message.tool_calls if isinstance(message, ChatMessageAssistant) else None
            fields = {
                "role": message.role,
                "text": message.text[:MAX_TEXT],
                "tool_calls": [{"name": call.function, "arguments": call.arguments} for call in calls or []],
            }
            yield Event("message", fields, self._job)
