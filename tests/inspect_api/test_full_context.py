"""A full context is the episode's limit, and any other refusal is an error in the service's own words."""

import asyncio
import json
import pickle

import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, Model, ModelOutput, get_model
from inspect_ai.util import LimitExceededError

from tests.support.common import http_server, write
from vmsweep.inspect_api import full_context, inspect_private
from vmsweep.records.jobs import CellSpec, Job, JobResult, PickledJob
from vmsweep.records.model_calls import CallFailed, PermitRequest
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.jobs.eval_loop import EvalLoop
from vmsweep.workers.jobs.outbox import Outbox

TASK = """
    from inspect_ai import Task, task
    from inspect_ai.agent import react
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageUser, GenerateConfig, get_model
    from inspect_ai.scorer import Score, accuracy, includes, model_graded_qa, scorer
    from inspect_ai.solver import generate, solver

    @solver
    def heedless():
        async def solve(state, generate):
            while True:
                state = await generate(state)
                state.messages.append(ChatMessageUser(content="Go on."))
        return solve

    @solver
    def parses():
        async def solve(state, generate):
            state.metadata["number"] = int((await generate(state)).output.completion)
            return state
        return solve

    @solver
    def insists():
        async def solve(state, generate):
            while not (await get_model().generate(state.messages)).completion:
                pass
        return solve

    @solver
    def converses():
        async def solve(state, generate):
            user = get_model("openai-api/own/user", base_url=get_model().api.base_url, api_key="test-key")
            while True:
                state = await generate(state)
                state.messages.append(ChatMessageUser(content=(await user.generate("Reply.")).completion))
        return solve

    @solver
    def shortens():
        async def solve(state, generate):
            if (await generate(state)).output.stop_reason == "model_length":
                state.messages = [ChatMessageUser(content="Short.")]
            return await generate(state)
        return solve

    @scorer(metrics=[accuracy()])
    def trusting():
        async def score(state, target):
            return Score(value=int("Yes" in (await get_model().generate("Long. Is it right?")).completion))
        return score

    @task
    def played(agent="generate", grader="includes"):
        agents = {"generate": generate, "react": react, "heedless": heedless, "shortens": shortens}
        agents |= {"insists": insists, "converses": converses, "parses": parses}
        graders = {"includes": includes, "trusting": trusting, "graded": lambda: model_graded_qa("Long. {answer}")}
        config = GenerateConfig(max_retries=0)
        return Task([Sample("x")], solver=agents[agent](), scorer=graders[grader](), config=config)
"""
LLAMA = "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it"
VLLM = "This model's maximum context length is 4096 tokens. However, your request has 5000 input tokens."
OVERFLOWS = {
    "llama-server": (400, {"code": 400, "message": LLAMA, "type": "exceed_context_size_error"}),
    "vLLM": (400, {"code": 400, "message": VLLM, "type": "BadRequestError"}),
    "OpenAI": (400, {"code": "context_length_exceeded", "message": VLLM}),
    "Anthropic": (400, {"type": "invalid_request_error", "message": "prompt is too long: 5000 tokens > 4096 maximum"}),
}


@pytest.fixture
def play(monkeypatch):
    """Return a function that runs one episode in a worker's eval loop, against a mock service.

    The service gives `refusal` to any request that has the word "Long". The function returns the job's result, its
    sample, the number of requests and the failed calls that were reported to the driver.
    """
    monkeypatch.setattr(Model, "_connection_concurrency", Model._connection_concurrency)
    write("played.py", TASK)

    async def run(refusal, prompt="Long.", model="openai-api/own/some-model", **params):
        asked, messages_to_driver = [], []

        def answer(request, body):
            asked.append(json.loads(body))
            if b"Long." in body:
                return refusal[0], {"x-should-retry": "false"}, {"type": "error", "error": refusal[1]}
            choice = {"index": 0, "message": {"role": "assistant", "content": "4096"}, "finish_reason": "stop"}
            usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
            return 200, {}, {"id": "1", "model": "some-model", "choices": [choice], "usage": usage}

        loop = EvalLoop(Outbox(), Settings())
        loop.take_over_connections()
        with http_server(answer) as url:
            spec = CellSpec("played.py@played", params, model, {"api_key": "test-key"}, url)
            job = Job(1, "cell", spec, Sample(prompt, id=1, target="4096"), 1, None)
            running = asyncio.ensure_future(loop.run())
            try:
                async with asyncio.timeout(120):
                    await loop.submit(PickledJob(1, "episode", "cell", spec, pickle.dumps(job)))
                    while not any(isinstance(each, JobResult) for each in messages_to_driver):
                        for message in await loop.outbox.take(1):
                            messages_to_driver.append(message)
                            if isinstance(message, PermitRequest):
                                loop.permits.answer(message.permit, None)
            finally:
                running.cancel()
                await asyncio.wait([running])
        result = next(each for each in messages_to_driver if isinstance(each, JobResult))
        failures = [each for each in messages_to_driver if isinstance(each, CallFailed)]
        return result, inspect_private.unpack(result.sample), len(asked), failures

    return run


@pytest.mark.parametrize("service", OVERFLOWS)
async def test_a_full_context_is_a_limit_and_the_services_words_are_not_the_models_answer(play, service):
    model = "anthropic/claude-sonnet-4-5" if service == "Anthropic" else "openai-api/own/some-model"
    result, sample, calls, failures = await play(OVERFLOWS[service], model=model)
    assert (result.status, result.cause, sample.limit.type, calls, failures) == ("done", None, "context", 1, [])
    assert "4096" in sample.limit.reason
    assert result.scores == {"includes": "I"}  # The target is among the service's words.


@pytest.mark.parametrize(("agent", "calls"), [("react", 1), ("heedless", 2), ("converses", 3), ("insists", 10)])
async def test_any_agent_ends_at_a_full_context(play, monkeypatch, agent, calls):
    monkeypatch.setattr(full_context, "MAX_REFUSALS", 10)
    result, sample, made, _ = await play(OVERFLOWS["llama-server"], agent=agent)
    assert (result.status, sample.limit.type, made) == ("done", "context", calls)


async def test_an_agent_that_shortens_its_conversation_goes_on_with_no_limit(play):
    result, sample, _, _ = await play(OVERFLOWS["llama-server"], agent="shortens")
    assert (result.status, sample.limit, result.scores) == ("done", None, {"includes": "C"})


async def test_the_error_of_a_solver_that_cannot_take_an_empty_reply_names_the_full_context(play):
    result, _, _, _ = await play(OVERFLOWS["llama-server"], agent="parses")
    assert (result.status, "ValueError" in result.cause, LLAMA in result.cause) == ("error", True, True)


def test_an_agent_may_pass_each_refused_conversation_to_a_larger_model():
    overflow, conversation = full_context.Overflow(), []
    small, large = get_model("mockllm/small"), get_model("mockllm/large")
    refusal = ModelOutput.from_content("small", "", stop_reason="model_length")
    for _ in range(3):
        conversation.append(ChatMessageUser(content="More."))
        overflow.note(small, conversation, refusal)
        overflow.note(large, conversation, ModelOutput.from_content("large", "Done."))
    overflow.note(small, conversation, refusal)
    with pytest.raises(LimitExceededError):
        overflow.note(small, conversation * 2, refusal)


@pytest.mark.parametrize(("grader", "status"), [("trusting", "error"), ("graded", "done")])
async def test_a_graders_full_context_is_neither_the_agents_limit_nor_its_failure(play, grader, status):
    result, sample, _, _ = await play(OVERFLOWS["llama-server"], prompt="Short.", grader=grader)
    assert (result.status, sample.limit) == (status, None)
    if status == "error":
        assert "without its grader" in result.cause and LLAMA in result.cause
    else:
        assert str(result.scores["model_graded_qa"]) == "nan"


@pytest.mark.parametrize("status", [400, 500])
async def test_an_errors_line_is_the_services_own_answer(play, status):
    result, sample, _, _ = await play((status, {"message": "Roles must alternate."}), prompt="Long. " * 500)
    assert result.cause == f"the call to openai-api/own/some-model failed: HTTP {status}: Roles must alternate."
    assert (result.status, sample.limit) == ("retry", None)


async def test_a_service_that_takes_no_tools_stops_the_model_at_the_first_call(play):
    refusal = 400, {"message": "tools param requires --jinja flag"}
    result, _, calls, _ = await play(refusal, agent="react")
    assert (result.status, calls, "The task offers it tools" in result.cause) == ("retry", 1, True)
