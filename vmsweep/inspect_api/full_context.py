"""Treat a conversation that outgrows the model's context alike, whichever provider reports it.

Inspect's agents expect a reply whose stop reason is `model_length`, and may then shorten the conversation and go on.
Inspect gives such a reply only for the errors that it knows, and does not record that a limit ended the episode.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inspect_ai.event import Event, ModelEvent, ScoreEvent, SpanBeginEvent
from inspect_ai.log import EvalSample, EvalSampleLimit
from inspect_ai.model import ChatMessage, Model, ModelOutput
from inspect_ai.util import LimitExceededError

from vmsweep.inspect_api import inspect_private, service_errors

# An agent is stopped after this many refusals in a row. They use no tokens, so no limit of the task's would stop it.
MAX_REFUSALS = 100
_REASON = "The model's context is full."
_UNKNOWN_SIZE = -1  # Inspect uses this value for a limit that has no number.


def as_output(model: Model, error: Exception) -> ModelOutput | None:
    """Return the reply that stands for this error, if the error says that the context is full."""
    found = service_errors.classify(error)
    if found.meaning != "full_context":
        return None
    output = ModelOutput.from_content(model.name, "", stop_reason="model_length", error=found.summary)
    inspect_private.mark_as_rejection(output)
    return output


def is_refusal(output: ModelOutput) -> bool:
    """Tell whether the model wrote nothing because the conversation does not fit."""
    has_written = bool(output.usage and output.usage.output_tokens)
    return not output.empty and output.stop_reason == "model_length" and not has_written


def clear_refusal_text(output: ModelOutput) -> None:
    """Move the service's words out of a refusal's text, where a scorer would take them for the model's answer."""
    if is_refusal(output) and output.completion:
        output.error = output.error or output.completion
        output.message.content = output.completion = ""


@dataclass(frozen=True)
class _Refused:
    """This sums up the calls that one model has refused since it last answered."""

    conversation: list[str]
    """This holds the text of each message of the latest call."""
    shortest: int
    """The shortest of the conversations had this many characters."""
    futile_calls: int
    """This counts the call with the shortest conversation, and all calls since."""


class Overflow:
    """This stops an agent that takes no notice of a full context, and that might otherwise ask for ever."""

    def __init__(self) -> None:
        self._refused: dict[tuple[str, str | None], _Refused] = {}

    def note(self, model: Model, conversation: Sequence[ChatMessage], output: ModelOutput) -> None:
        """Raise Inspect's error for a limit if the agent has only added to a refused conversation, or keeps asking."""
        model_key = str(model), model.role
        before = self._refused.pop(model_key, None)
        if not is_refusal(output) and not self._refused:
            return
        texts = [message.text for message in conversation]
        if not is_refusal(output):
            # An answer from another model, such as a simulated user, helps only if it is to the refused conversation.
            self._refused = {other: each for other, each in self._refused.items() if each.conversation != texts}
            return
        size = sum(map(len, texts))
        if before is None or size < before.shortest:
            self._refused[model_key] = _Refused(texts, shortest=size, futile_calls=1)
            return
        self._refused[model_key] = _Refused(texts, shortest=before.shortest, futile_calls=before.futile_calls + 1)
        has_only_added = (
            len(texts) > len(before.conversation) and texts[: len(before.conversation)] == before.conversation
        )
        if has_only_added or before.futile_calls + 1 >= MAX_REFUSALS:
            raise LimitExceededError("custom", value=_UNKNOWN_SIZE, limit=_UNKNOWN_SIZE, message=_reason(output))


def limit_of(sample: EvalSample) -> EvalSampleLimit | None:
    """Return the limit that ended a finished sample. It is the context if the agent's last call found that full."""
    reason = None
    for event in sample.events:
        if isinstance(event, SpanBeginEvent) and event.type == "scorer":
            break
        if isinstance(event, ModelEvent):
            reason = _reason_in(event)
    if reason is None or (sample.limit and sample.limit.reason != reason):
        return sample.limit
    return EvalSampleLimit(type="context", limit=_UNKNOWN_SIZE, reason=reason)


def with_reason(cause: str, events: Iterable[Event]) -> str:
    """Add to an error's cause that the last call found the context full, if it did: the empty reply may explain it."""
    calls = [event for event in events if isinstance(event, ModelEvent)]
    if calls and is_refusal(calls[-1].output) and _REASON not in cause:
        return f"its last reply was empty. {_reason(calls[-1].output).rstrip('.')}. Then it failed: {cause}"
    return cause


def invalid_score_cause(events: Iterable[Event]) -> str | None:
    """Return the cause of an error if a scorer gave a verdict although its last call did not fit in the context."""
    is_scoring, refused = False, None
    for event in events:
        if isinstance(event, SpanBeginEvent) and event.type == "scorer":
            is_scoring, refused = True, None
        elif isinstance(event, ModelEvent) and is_scoring:
            refused = event if is_refusal(event.output) or (event.error or "").startswith(_REASON) else None
        elif isinstance(event, ScoreEvent) and refused:
            if _is_verdict(event.score.value):
                return f"a scorer gave a score without its grader {refused.model}. {_reason_in(refused)}"
            refused = None
    return None


def _is_verdict(value: object) -> bool:
    """Tell whether a score's value is a verdict. Without one, Inspect's graders give NaN and our judge `unknown`."""
    if isinstance(value, dict):
        return any(map(_is_verdict, value.values()))
    return value not in (None, "unknown") and not (isinstance(value, float) and math.isnan(value))


def _reason_in(call: ModelEvent) -> str | None:
    """Return the text that reports a full context, if this call met one."""
    if call.error:
        return call.error if call.error.startswith(_REASON) else None
    return _reason(call.output) if not call.output.empty and call.output.stop_reason == "model_length" else None


def _reason(output: ModelOutput) -> str:
    if not output.error:
        return _REASON
    return f"{_REASON} The service answered: {service_errors.one_line(output.error)}"
