"""The start-up check calls every model that a sweep will use, with the settings that it will use."""

import threading

import pytest

from tests.support.common import openai_service, write
from tests.support.planning import sweep_of
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.driver.models import startup_check
from vmsweep.driver.plan.planner import make_plan
from vmsweep.records.jobs import CellSpec
from vmsweep.tasks.grading.judge import judge

TASK = """
    import os

    from inspect_ai import Task, task
    from inspect_ai.agent import react
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig, get_model
    from inspect_ai.scorer import Score, accuracy, model_graded_qa, multi_scorer, scorer

    @scorer(metrics=[accuracy()])
    def own(judge_model, tokenizer_model="google/flan-t5-small"):
        made = get_model("openai-api/lab/made", config=GenerateConfig(seed=1), api_key="test-key")

        def count(text):
            return len(text + tokenizer_model)

        async def score(state, target):
            await made.generate("Judge."), await get_model(judge_model).generate("Judge.")
            return Score(value=count(state.output.completion))
        return score

    @task
    def crowded(temperature=0.5):
        critic = get_model("openai-api/lab/critic", config=GenerateConfig(temperature=0.1))
        panel = multi_scorer([model_graded_qa(model=["openai-api/lab/first", "openai-api/lab/second"])], "mode")
        return Task(
            [Sample("x")],
            solver=react(model="openai-api/lab/helper"),
            scorer=[panel, own("openai-api/lab/named")],
            model_roles={"grader": "openai-api/lab/grader", "critic": critic},
            config=GenerateConfig(temperature=temperature),
        )

    @task
    def plain(temperature=0.5, prompt="x", grader=None):
        config = GenerateConfig(temperature=temperature)
        return Task([Sample(prompt)], scorer=model_graded_qa(model=grader), config=config)

    @scorer(metrics=[accuracy()])
    def optional(judge_model, use_judge=False):
        inner = model_graded_qa(model=judge_model)

        async def score(state, target):
            if use_judge:
                await get_model(judge_model).generate("Judge."), await inner(state, target)
            return Score(value=1)
        return score

    @task
    def judged(grader, is_optional):
        return Task([Sample("x")], scorer=optional(grader) if is_optional else own(grader))

    GRADER = "openai-api/lab/second"

    @scorer(metrics=[accuracy()])
    def inline():
        async def score(state, target):
            await get_model("openai-api/lab/first").generate("Judge."), await get_model(model=GRADER).generate("Judge.")
            await get_model("openai-api/lab/gr" + state.input_text).generate("google/flan-t5-small")
            await get_model("openai-api/lab/helper", responses_api=False).generate("Judge.")
            if state.epoch > 1:
                await get_model("openai-api/lab/critic").generate("Judge.")
            return Score(value=1)
        return score

    @task
    def written():
        return Task([Sample("ader")], scorer=inline())

    @task
    def own_key():
        url, key = os.environ["LAB_BASE_URL"], os.environ["LAB_API_KEY"]
        grader = get_model("openai/grader", base_url=url, api_key=key, responses_api=False)
        return Task([Sample("x")], scorer=model_graded_qa(model=grader))
"""
MODELS = ["agent", "made", "named", "critic", "grader", "first", "second", "helper"]
AGENT = "openai-api/lab/agent"


@pytest.fixture(scope="module")
def server():
    """One server serves every test, because Inspect remembers each model together with its address."""
    replies = []
    with openai_service(lambda request: replies[-1](request), models=MODELS) as url:
        yield url, replies


@pytest.fixture
def serve(server, monkeypatch):
    """Return a function that sets the service's reply, and returns the list of the requests that it will get."""
    url, replies = server
    monkeypatch.setenv("LAB_API_KEY", "test-key")
    monkeypatch.setenv("LAB_BASE_URL", url)
    write("tasks.py", TASK)

    def set_reply(reply=lambda request: "OK."):
        asked = []

        def record_and_reply(request):
            asked.append(request)
            return reply(request)

        replies.append(record_and_reply)
        return asked

    return set_reply


def cells(name="plain", params=None, vary=None, **settings):
    return make_plan(sweep_of(f"tasks.py@{name}", [AGENT], params or {}, vary or {}, generate_args=settings)).cells


def refuses_heat(request):
    return (400, None, "temperature is above 2") if request.get("temperature", 0) > 2 else "OK."


def test_roles_graders_and_an_agents_own_model_are_each_called_with_their_own_settings(serve):
    asked = serve()
    assert startup_check.failures(cells("crowded", max_tokens=900, batch=True, cache=True)) == []
    assert sorted(each["model"] for each in asked) == sorted(MODELS)
    settings = {each["model"]: [each.get(name) for name in ("temperature", "max_tokens", "seed")] for each in asked}
    assert settings["agent"] == [0.5, 900, None]
    assert (settings["critic"], settings["made"]) == ([0.1, None, None], [None, None, 1])


def test_a_refused_setting_names_only_its_cells_and_cells_with_equal_settings_share_a_call(serve):
    asked = serve(refuses_heat)
    planned = cells(vary={"temperature": [1, 3], "prompt": ["a", "b"]})
    (failure,) = startup_check.failures(planned)
    # The third call has no settings, which shows that they are the cause.
    assert (len(asked), failure.model, failure.cells) == (3, AGENT, [cell.id for cell in planned[2:]])
    assert "(temperature). The service answered: HTTP 400: temperature is above 2" in str(failure.error)


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        ((400, None, "'max_tokens' is too large. This model's maximum context length is 512"), InputError, "is 512"),
        ((400, "context_length_exceeded", "You requested 9010 tokens"), InputError, "requested 9010 tokens"),
        ((400, None, "lab/agent is not a valid model ID"), InputError, "not a valid model ID"),
        ((400, None, "A system message is required"), None, None),
        ((429, "insufficient_quota"), Unavailable, "used up"),
        ((400, None, "'messages' must contain the word 'json'"), None, None),
        ((500, "server_error"), None, None),
    ],
)
def test_only_a_failure_that_every_episode_would_share_stops_a_cell(serve, reply, kind, message):
    serve(lambda request: reply)
    errors = [each.error for each in startup_check.failures(cells(max_tokens=9000))]
    assert [isinstance(error, kind) and message in str(error) for error in errors] == ([True] if kind else [])
    assert kind is Unavailable or not any(isinstance(error, Unavailable) for error in errors)


@pytest.mark.parametrize(
    ("grader", "message"),
    [("openai-api/lab/typo", "does not know this model"), ("openai/some-model", "OPENAI_API_KEY")],
)
def test_a_grader_with_a_wrong_name_or_no_key_is_found(serve, grader, message):
    serve()
    (failure,) = startup_check.failures(cells(params={"grader": grader}))
    assert (failure.model, message in str(failure.error)) == (grader, True)
    assert str(failure.error).endswith("The task or its scorer names this model.")


async def test_the_model_that_an_added_judge_names_is_called_with_its_schema(serve):
    asked = serve(lambda request: (400, None, "json_schema is not supported") if "response_format" in request else "")
    with pytest.raises(InputError, match="json_schema is not supported"):
        await startup_check.check(CellSpec("vmsweep/judge", {}, "none/none"), judge("openai-api/lab/grader"))
    assert [each.get("response_format", {}).get("type") for each in asked] == ["json_schema", None]


@pytest.mark.parametrize("is_optional", [False, True])
def test_a_judge_that_may_never_be_called_is_told_of_and_stops_nothing(serve, is_optional):
    serve()
    planned, notes = cells("judged", {"grader": "openai/some-model", "is_optional": is_optional}), []
    errors = [str(each.error) for each in startup_check.failures(planned, notes.append)]
    assert (len(errors), len(notes)) == ((0, 1) if is_optional else (1, 0))
    assert "OPENAI_API_KEY" in (errors + notes)[0]


def test_a_grader_is_called_with_the_key_that_its_task_read_from_another_variable(serve):
    asked = serve()
    assert startup_check.failures(cells("own_key")) == []
    assert sorted(each["model"] for each in asked) == ["agent", "grader"]


def test_a_wide_sweep_makes_few_calls_and_a_spent_account_gets_only_one(serve, monkeypatch):
    monkeypatch.setattr(startup_check, "MAX_SETTINGS_PER_MODEL", 3)
    planned, asked = cells(vary={"temperature": [0, 0.25, 0.5, 0.75, 1]}), serve()
    assert startup_check.failures(planned) == []
    assert sorted(each["temperature"] for each in asked) == [0, 0.5, 1]
    asked = serve(lambda request: (402, "no_credit"))
    (failure,) = startup_check.failures(planned)
    assert (len(asked), failure.cells) == (1, [cell.id for cell in planned])


def test_a_model_that_keeps_the_check_waiting_is_named(serve, monkeypatch):
    monkeypatch.setattr(startup_check, "SLOW_SECONDS", 0)
    monkeypatch.setattr(startup_check, "TIMEOUT_SECONDS", 1)
    notes, released = [], threading.Event()
    serve(lambda request: released.wait(60) and "OK.")
    try:
        assert startup_check.failures(cells(), notes.append) == []
    finally:
        released.set()
    assert [note.partition(",")[0] for note in notes] == [
        f"Waiting for {AGENT} to answer a short test call",
        f"{AGENT} did not answer the test call. The sweep goes on",
    ]


def test_models_that_a_functions_body_names_are_called_and_only_the_certain_ones_stop_it(serve):
    asked, notes = serve(lambda request: "OK." if request["model"] == "agent" else (401, "invalid_api_key")), []
    stopping = sorted(each.model for each in startup_check.failures(cells("written"), notes.append))
    assert sorted(each["model"] for each in asked) == ["agent", "critic", "first", "helper", "second"]
    assert stopping == ["openai-api/lab/first", "openai-api/lab/second"]
    assert sorted(note.split()[2] for note in notes) == ["openai-api/lab/critic", "openai-api/lab/helper"]
