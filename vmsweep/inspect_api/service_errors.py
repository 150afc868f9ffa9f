"""Decide what an error from a model's service means for the sweep. Every provider's library raises its own kind."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vmsweep.common import secrets

Meaning = Literal["spent", "refused", "no_tools", "too_large", "full_context", "slow_down", "other"]
"""An error from a service has one of these meanings.

- `spent` means that the account has no money or quota left.
- `refused` means that the key or the model's name is wrong.
- `no_tools` means that the model or its server takes no request that offers tools.
- `too_large` means that the account can never send this one request.
- `full_context` means that the conversation does not fit in the model's context.
- `slow_down` means that there are too many calls at once.
- `other` leaves it to Inspect to decide what to do.
"""

MAX_SUMMARY = 300
MAX_RETRY_SECONDS = 300
# Only this many characters of an answer are searched for a full context. Further on, it may be quoting the request.
SEARCHED_CHARACTERS = 400

_SPENT = re.compile(
    "|".join(
        [
            # OpenAI
            r"insufficient_quota|billing_not_active|billing_hard_limit_reached|credit_balance_exhausted",
            r"(organization|project|api_key)_(usage|spend)_limit_exceeded",
            # Anthropic
            r"enforced_spend_limit_reached|credit balance is too low|reached your specified (workspace )?API usage lim",
            # Gemini. Its "exceeded your current quota" alone is often only the limit per minute.
            r"monthly spending cap|quotaId\W+[\w-]*PerDay",
            # OpenRouter, then Bedrock
            r"(budget|key) limit|too many tokens per day",
        ]
    ),
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(r"Request too large|weight_exceeds_budget")
# These are the answers of vLLM, llama-server, Ollama and OpenRouter. Each is matched from the start of the answer,
# since an error about something else may quote a prompt that has the same words.
_NO_TOOLS = re.compile(
    r'"auto" tool choice requires --enable-auto-tool-choice|tools param requires --jinja flag'
    r"|\S+ does not support tools|No endpoints found that support tool use"
)
_FULL_CONTEXT_CODES = ("context_length_exceeded", "exceed_context_size_error")  # OpenAI's, and llama-server's
_FULL_CONTEXT = re.compile(
    "|".join(
        [
            # OpenAI, vLLM, SGLang, OpenRouter, Mistral, DeepSeek and Together
            r"maximum context length|exceeds the context window|than the (model's )?context length",
            r"longer than the maximum model length|context length is only|exceeds the maximum allowed (input )?length",
            r"max_tokens must be at least 1, got -",
            # LM Studio
            r"is loaded with (a )?context length of only|n_keep\W+\d+\W*>= n_ctx",
            # llama-server, and Ollama
            r"exceeds the available context size|exceeds the context length",
            # Anthropic, and Bedrock
            r"(prompt|input) is too long|exceed context limit|too many input tokens|input tokens exceeded",
            # Gemini, and xAI
            r"exceeds the maximum number of tokens|maximum prompt length|input_too_large",
            # Groq, Moonshot, Cloudflare, MiniMax and LiteLLM
            r"reduce the length of the messages|exceeded model token limit|context window (exceeds )?limit",
            r"ContextWindowExceededError",
            # Text Generation Inference
            r"`inputs` (tokens \+ `max_new_tokens` must be <=|must have less than)",
        ]
    ),
    re.IGNORECASE,
)
# The errors of OpenAI's Responses API, and those inside a Bedrock stream, have a code but no HTTP status of their own.
_STATUS_OF_CODE = {
    "rate_limit_exceeded": 429,
    "throttlingexception": 429,
    "toomanyrequestsexception": 429,
    "unrecognizedclientexception": 401,
    "expiredtokenexception": 401,
    "invalid_api_key": 401,
    "model_not_found": 404,
}
_ADVICE = {
    401: "The service refused the key. Check {keys}.",
    403: "The key may not use this model. Check {keys}, and the model's name.",
    404: "The service does not know this model. Check its name, and the base URL if you set one.",
}

NO_SERVICE = ("scripted/", "mockllm/", "none/")
"""A model whose name starts with one of these runs in this process, and calls no service."""


@dataclass(frozen=True)
class ServiceError:
    meaning: Meaning
    status: int | None
    summary: str
    """This gives the status and the service's own words, in one line and with no key."""
    retry_seconds: float | None
    """The service asked us to wait this long."""

    def refusal(self, model: str, key_names: Sequence[str]) -> str | None:
        """Say why every call to the model would fail as this one did. Return None if others may succeed."""
        if self.meaning == "spent":
            advice = f"The account's quota or credit is used up. The service answered: {self.summary}"
        elif self.meaning == "no_tools":
            advice = f"The task offers it tools, which its service does not accept. It answered: {self.summary}"
        elif self.meaning == "refused":
            advice = _ADVICE.get(self.status or 0, _ADVICE[401]).format(keys=" or ".join(key_names) or "it")
        else:
            return None
        status = f" (HTTP {self.status})" if self.status else ""
        return f"The model {model} cannot be used{status}. {advice}"


def classify(error: BaseException) -> ServiceError:
    """Decide what an error means. Its causes count too, since Inspect and the providers' libraries wrap errors."""
    chain = list(_causes(error))
    origin = next((each for each in chain if _status(each) or _code(each) or _body(each)), None)
    if origin is None:
        # No service gave this error. It may quote the request, so its words say nothing.
        last_attempt = chain[1] if type(error).__name__ == "RetryError" and len(chain) > 1 else error
        return ServiceError("other", None, _summary(last_attempt, None), None)
    if type(origin).__name__ == "ModelGenerateError" and origin.__cause__:
        origin = origin.__cause__  # Inspect's wrapper has the status, but its text is a dump of the request.
    status = _status(origin)
    details = [getattr(origin, name, None) for name in ("body", "details", "response")]
    text = " ".join([_code(origin), str(origin), *(str(each) for each in details if isinstance(each, dict | list))])
    meaning: Meaning
    if _is_full_context(origin, status):
        meaning = "full_context"
    elif _NO_TOOLS.match(_message(origin)):
        meaning = "no_tools"
    else:
        meaning = _meaning(status, text)
    return ServiceError(meaning, status, _summary(origin, status), _retry_seconds(origin))


def is_unreachable(error: BaseException) -> bool:
    """Tell whether OpenAI's or Anthropic's library could not connect at all."""
    return any(type(each).__name__ == "APIConnectionError" for each in _causes(error))


def one_line(answer: str) -> str:
    """Make a service's answer fit in a message. Keys are removed before it is cut, so that no part of one is left."""
    line = " ".join(secrets.redact(answer).split())
    return line if len(line) <= MAX_SUMMARY else f"{line[: MAX_SUMMARY - 3]}..."


def _is_full_context(error: BaseException, status: int | None) -> bool:
    if _code(error) in _FULL_CONTEXT_CODES or _body(error).get("type") in _FULL_CONTEXT_CODES:
        return True  # Older versions of llama-server give this type the status 500.
    # llama-server's 500 "Context size has been exceeded" is about memory that all its calls share, so it may pass.
    return status in (None, 400, 403, 413, 422) and bool(_FULL_CONTEXT.search(_message(error)[:SEARCHED_CHARACTERS]))


def _meaning(status: int | None, text: str) -> Meaning:
    if status == 402 and "in_flight_budget_exhausted" in text:
        return "slow_down"
    if status in (402, 429) and _TOO_LARGE.search(text):
        return "too_large"
    if status == 402 or (status in (None, 400, 403, 429) and _SPENT.search(text)):
        return "spent"
    if status in _ADVICE or (status == 400 and "API key not valid" in text):
        return "refused"
    return "slow_down" if status == 429 else "other"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, then the error that caused it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _response(error: BaseException) -> dict[str, object]:
    """Return the parsed response that the errors of botocore and of Inspect's OpenRouter provider carry."""
    response = getattr(error, "response", None)
    return response if isinstance(response, dict) else {}


def _code(error: BaseException) -> str:
    """Return the service's name for the error, such as `insufficient_quota`, or an empty text."""
    aws = _response(error).get("Error")
    code = aws.get("Code") if isinstance(aws, dict) else getattr(error, "code", None)
    return code if isinstance(code, str) else ""


def _status(error: BaseException) -> int | None:
    """Return the error's HTTP status, wherever its library keeps it."""
    aws = _response(error).get("ResponseMetadata")
    candidates = [
        getattr(error, "status_code", None),
        getattr(error, "code", None),  # Google's library keeps the status here.
        _response(error).get("code"),
        _STATUS_OF_CODE.get(_code(error).lower()),
        aws.get("HTTPStatusCode") if isinstance(aws, dict) else None,
    ]
    # An error inside a stream has the status 200 of the response that carried it.
    return next((each for each in candidates if isinstance(each, int) and 400 <= each < 600), None)


def _body(error: BaseException) -> dict[str, object]:
    """Return the object in which the service described the error, or an empty one."""
    body = getattr(error, "body", None) or getattr(error, "details", None) or _response(error)
    if isinstance(body, dict):
        inner = body.get("error") or body.get("Error")
        body = inner if isinstance(inner, dict) else body
    if isinstance(body, str):  # OpenAI's library leaves an answer that is plain text out of the error's own text.
        return {"message": body}
    return body if isinstance(body, dict) else {}


def _message(error: BaseException) -> str:
    """Return the service's own message."""
    body = _body(error)
    words = str(body.get("message") or body.get("Message") or body.get("detail") or error)
    # OpenRouter says only "Provider returned error", and passes that provider's answer on beside it.
    metadata = body.get("metadata")
    return f"{words}: {metadata['raw']}" if isinstance(metadata, dict) and metadata.get("raw") else words


def _summary(error: BaseException, status: int | None) -> str:
    code = "" if _code(error) == str(status) else _code(error)
    name = " ".join(filter(None, [f"HTTP {status}" if status else "", code])) or type(error).__name__
    words = _message(error).strip()
    return one_line(f"{name}: {words}" if words else name)


def _retry_seconds(error: BaseException) -> float | None:
    """Return the wait that the `Retry-After` header asks for, up to `MAX_RETRY_SECONDS`."""
    asked = str(getattr(getattr(error, "response", None), "headers", {}).get("retry-after", ""))
    return min(int(asked[:9]), MAX_RETRY_SECONDS) if asked.isdecimal() else None
