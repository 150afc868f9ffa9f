"""Each service's real answers are classified correctly, in the form in which its own library raises them."""

import anthropic
import httpx
import openai
import pytest
from botocore.exceptions import ClientError
from inspect_ai.model._openai import OpenAIResponseError
from inspect_ai.model._providers.openrouter import OpenRouterError

from vmsweep.inspect_api.service_errors import classify

REQUEST = httpx.Request("POST", "http://127.0.0.1:9")


def raised(library, status, body, **headers):
    """Return the error that the library's own client raises for this answer."""
    response = httpx.Response(status, json=body, headers=headers, request=REQUEST)
    client = (openai.OpenAI if library is openai else anthropic.Anthropic)(api_key="k", base_url="http://127.0.0.1:9")
    return client._make_status_error_from_response(response)


def openai_error(status, code, message="No.", type="requests", **headers):
    return raised(openai, status, {"error": {"message": message, "type": type, "code": code}}, **headers)


def anthropic_error(status, message, **fields):
    return raised(anthropic, status, {"type": "error", "error": {"type": "some_error", "message": message, **fields}})


def openrouter_error(status, message, reason=None, raw=None, **headers):
    error = {"code": status, "message": message, "metadata": {"reason": reason, "raw": raw}}
    return raised(openai, status, {"error": error}, **headers)


def llama_server_error(status, message, type="exceed_context_size_error"):
    return raised(openai, status, {"error": {"code": status, "message": message, "type": type}})


class GeminiError(Exception):
    """This stand-in has the fields of google-genai's `APIError`."""

    def __init__(self, message, quota="GenerateRequestsPerMinutePerProjectPerModel", code=429):
        self.code = code
        self.details = {"error": {"message": message, "details": [{"violations": [{"quotaId": quota}]}]}}
        super().__init__(f"{code} RESOURCE_EXHAUSTED. {self.details}")


def bedrock_error(status, code, message="No."):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, "C"
    )


SPENT_CODES = [
    "insufficient_quota",
    "billing_not_active",
    "credit_balance_exhausted",
    "organization_usage_limit_exceeded",
    *(f"{whose}_spend_limit_exceeded" for whose in ("organization", "project", "api_key")),
]
ANSWERS = {
    "spent": [
        *(openai_error(429, code) for code in SPENT_CODES),
        openai_error(429, None, type="insufficient_quota"),
        OpenAIResponseError("insufficient_quota", "No."),
        anthropic_error(429, "No.", details={"error_code": "enforced_spend_limit_reached"}),
        anthropic_error(400, "You have reached your specified API usage limits."),
        anthropic_error(400, "You have reached your specified workspace API usage limits."),
        anthropic_error(400, "Your credit balance is too low to access the API."),
        GeminiError("Your project has exceeded its monthly spending cap."),
        GeminiError("You exceeded your current quota.", "GenerateRequestsPerDayPerProjectPerModel-FreeTier"),
        openrouter_error(402, "Insufficient credits"),
        openrouter_error(403, "Budget limit exceeded (monthly limit)"),
        OpenRouterError({"code": 402, "message": "Insufficient credits"}),
        bedrock_error(429, "ThrottlingException", "Too many tokens per day, please wait."),
    ],
    "too_large": [
        openai_error(429, "rate_limit_exceeded", "Request too large for a-model on tokens per min (TPM)"),
        openrouter_error(402, "No.", "weight_exceeds_budget"),
    ],
    "full_context": [
        llama_server_error(400, "request (2358 tokens) exceeds the available context size (2048 tokens)"),
        llama_server_error(500, "the request exceeds the available context size. try increasing the context size"),
        openai_error(400, "context_length_exceeded"),
        OpenAIResponseError("context_length_exceeded", "Your input exceeds the context window of this model."),
        raised(openai, 400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}),
        openai_error(400, 400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
        openai_error(400, 400, "max_tokens must be at least 1, got -904."),
        openai_error(400, 400, "The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
        raised(openai, 422, {"error": "Input validation error: `inputs` must have less than 4096 tokens."}),
        openai.APIError("In a stream.", REQUEST, body={"message": "request exceeds the available context size"}),
        anthropic_error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        GeminiError("The input token count (9) exceeds the maximum number of tokens allowed (8).", code=400),
        openrouter_error(400, "Provider returned error", raw='{"message": "prompt is too long"}'),
        bedrock_error(400, "ValidationException", "Input is too long for requested model."),
    ],
    "slow_down": [
        openai_error(429, "rate_limit_exceeded", "Rate limit reached"),
        OpenAIResponseError("rate_limit_exceeded", "No."),
        anthropic_error(429, "This request would exceed your rate limit."),
        GeminiError("You exceeded your current quota."),
        openrouter_error(402, "No.", "in_flight_budget_exhausted"),
        bedrock_error(429, "ThrottlingException"),
        bedrock_error(200, "throttlingException"),
    ],
    "refused": [
        openai_error(401, "invalid_api_key"),
        openai_error(404, "model_not_found"),
        GeminiError("API key not valid.", code=400),
        bedrock_error(403, "AccessDeniedException"),
        bedrock_error(404, "ResourceNotFoundException"),
    ],
    "other": [
        llama_server_error(500, "Context size has been exceeded.", "server_error"),  # The calls' shared memory is full.
        openai_error(400, None, f"Invalid message: {'word ' * 100}What is the maximum context length?"),
        openai_error(400, None, "max_tokens is too large: 99999. This model supports at most 16384 completion tokens."),
        openai_error(400, None, "max_tokens must be at least 1, got 0."),
        anthropic_error(529, "Overloaded"),
        openai_error(500, "insufficient_quota"),
        OpenAIResponseError("server_error", "No."),
        bedrock_error(400, "ValidationException"),
        ConnectionError("It broke."),
    ],
}


@pytest.mark.parametrize(("meaning", "error"), [(each, error) for each in ANSWERS for error in ANSWERS[each]])
def test_each_answer_has_its_meaning_even_when_inspect_wraps_it(meaning, error):
    wrapper = RuntimeError("The request said: insufficient_quota. Request too large.")
    wrapper.__cause__ = error
    assert classify(error).meaning == meaning
    assert classify(wrapper).meaning == meaning
    assert bool(classify(error).refusal("m", ["KEY"])) == (meaning in ("spent", "refused"))


def test_a_refusal_gives_the_advice_that_fits():
    assert "Check KEY" in classify(openai_error(401, "invalid_api_key")).refusal("m", ["KEY"])
    told = classify(openrouter_error(403, "Budget limit exceeded")).refusal("m", ["KEY"])
    assert ("used up" in told, "Budget limit exceeded" in told, "KEY" in told) == (True, True, False)


def test_the_summary_has_the_answer_of_the_provider_behind_openrouter():
    error = openrouter_error(400, "Provider returned error", raw="No such tool.")
    assert classify(error).summary == "HTTP 400: Provider returned error: No such tool."


@pytest.mark.parametrize("body", [{"error": "No such tool."}, {"detail": "No such tool."}, "No such tool."])
def test_the_summary_has_an_answer_that_is_not_in_openais_form(body):
    assert classify(raised(openai, 422, body)).summary == "HTTP 422: No such tool."


def test_the_wait_that_a_service_asks_for_is_kept():
    assert (
        classify(openrouter_error(402, "No.", "in_flight_budget_exhausted", **{"Retry-After": "7"})).retry_seconds == 7
    )


@pytest.mark.parametrize(
    "message",
    [
        "Trying to keep the first 5000 tokens when context the overflows. However, the model is loaded with context "
        "length of only 4096 tokens, which is not enough.",
        "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)",
    ],
)
def test_lm_studios_full_context_is_recognised(message):
    assert classify(raised(openai, 400, {"error": message})).meaning == "full_context"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        (500, "tools param requires --jinja flag"),
        (400, "registry.ollama.ai/library/llama3:latest does not support tools"),
        (404, "No endpoints found that support tool use. To learn more, see the docs."),
    ],
)
def test_a_service_that_takes_no_tools_is_recognised_but_not_a_prompt_that_says_so(status, message):
    assert message in classify(openai_error(status, None, message)).refusal("some/model", [])
    assert classify(openai_error(400, None, f"This prompt is not allowed: {message}")).meaning == "other"


def test_a_long_answer_shows_where_it_was_cut():
    assert classify(openai_error(400, None, "word " * 500)).summary.endswith("...")
