"""Limits on connections hold across workers, and a service in trouble stops only its own cells and is never scored."""

import asyncio
import math
import os
import pickle
import threading
import time
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import Model

from tests.support.common import BIN, TASKS, events, eventually, logs, openai_service, results, started, vmsweep, write
from tests.support.planning import sweep_of
from vmsweep.driver.dispatch.loop import Dispatcher
from vmsweep.driver.dispatch.messages import Joined, Sent
from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.folder.row_findings import RowFindings
from vmsweep.driver.jobs.budget import Budget
from vmsweep.driver.jobs.episode_jobs import EpisodeJobs
from vmsweep.driver.models.outages import Outages
from vmsweep.driver.models.permits import Permits
from vmsweep.driver.models.rate_limits import RateLimits
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.progress import EventLog
from vmsweep.records.events import Event
from vmsweep.records.jobs import CellSpec, Job, JobResult, PickledJob
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.settings.run_settings import Settings
from vmsweep.workers.jobs.eval_loop import EvalLoop
from vmsweep.workers.jobs.outbox import Outbox

KEY = {"OPENAI_API_KEY": "test-key"}


def chatty(url, *more, models="openai/some-model"):
    """Return the command that runs the task `chatty` against the service at `url`."""
    service = ["--model", models, "--model-base-url", url, "-M", "responses_api=false"]
    return ["run", f"{TASKS}@chatty", *service, "--out", "out", *more]


def limits_with_waiting_calls(count, most=None):
    limits = RateLimits(most)
    for number in range(count):
        limits.ask((number % 3, number), "m", None)
    return limits


def test_a_limit_holds_over_all_workers_and_a_lost_one_gives_its_permits_back():
    permits = Permits(4, 900, print)
    for number in range(10):
        permits.ask(number % 3, PermitRequest(number, None, "m" if number < 9 else "other", None), None)
    assert permits.answers(None, ()) == {0: [(0, None), (3, None), (9, None)], 1: [(1, None)], 2: [(2, None)]}
    permits.release_worker(0)
    assert permits.answers(None, ()) == {1: [(4, None)], 2: [(5, None)]}


def test_a_burst_of_429s_halves_the_limit_once_and_it_grows_back_to_its_cap():
    limits = limits_with_waiting_calls(500, most=8)
    held = list(limits.grants())
    assert [limits.slow_down(permit) for permit in held] == [4, *[None] * 7]
    seen = []
    for _ in range(200):
        limits.release(held.pop(0))
        held += limits.grants()
        seen.append(len(held))
    assert (seen[:8], seen[-1], max(seen)) == ([7, 6, 5, 4, 4, 4, 4, 4], 8, 8)


def test_a_callers_own_limit_binds_that_caller_only():
    limits = RateLimits(None)
    for number, most in enumerate([1, 1, None, None, None, 2, 2, 2]):
        limits.ask((0, number), "m", most)
    assert [number for _, number in limits.grants()] == [0, 2, 3, 4, 5, 6]
    assert (limits.load("m", None), limits.load("m", 1)) == ((math.inf, 0), (1, 1))
    limits.release((0, 0))
    assert list(limits.grants()) == [(0, 1)]


def after_one_call(outages, seconds, answer="HTTP 500"):
    """Begin a call to the model "m", fail it with `answer` if there is one, and let `seconds` pass."""
    outages.advance(0)
    outages.began("m", (0, 0))
    if answer:
        outages.failed("m", (0, 0), answer, 0)
    outages.advance(seconds)
    return outages


@pytest.mark.parametrize(("answer", "told"), [("HTTP 500", "last answer was: HTTP 500"), (None, "not answered at all")])
def test_a_model_with_no_success_is_given_up_whatever_it_answers(answer, told):
    assert after_one_call(Outages(900), 899, answer).given_up() == {}
    assert told in after_one_call(Outages(900), 900, answer).given_up()["m"]
    assert after_one_call(Outages(900), 130, answer).waiting() == {"m": answer or "no answer for 0:02:00"}


def test_a_model_is_down_only_while_all_its_calls_fail():
    assert (after_one_call(Outages(900), 9).down(), after_one_call(Outages(900), 10).down()) == (set(), {"m"})
    outages = after_one_call(Outages(900), 899)
    outages.began("m", (0, 1))
    assert outages.down() == set()
    outages.ended("m", (0, 1), succeeded=True)
    outages.advance(950)
    assert (outages.down(), outages.waiting(), outages.given_up()) == (set(), {}, {})


def test_time_with_no_call_or_in_a_batch_does_not_count_but_endless_quick_failures_do():
    outages = after_one_call(Outages(900), 1)
    outages.ended("m", (0, 0), succeeded=False)
    outages.began("m", (0, 1), batched=True)
    outages.advance(5000)
    assert outages.given_up() == {}
    for number in range(2, 12):
        outages.began("m", (0, number))
        outages.failed("m", (0, number), "HTTP 400", 5000)
        outages.ended("m", (0, number), succeeded=False)
    assert list(outages.given_up()) == ["m"]


@pytest.mark.parametrize("tokens", [10**9, 1000])
def test_a_model_that_is_down_holds_up_no_other_under_a_budget(tokens, monkeypatch):
    """A made-up worker finishes the healthy model's episodes at once, and fails each call to the other model."""
    monkeypatch.setattr("vmsweep.driver.models.outages.DOWN_SECONDS", 0)
    sweep = sweep_of(f"{TASKS}@chatty", ["mockllm/down", "mockllm/healthy"], {"samples": 6})
    cells = make_plan(sweep).cells
    folder = Path("out")
    inbox = asyncio.Queue()
    log = EventLog(folder)
    episode_jobs = EpisodeJobs(cells, AttemptStore(folder), log, RowFindings(folder, {}), None, Budget(tokens=tokens))

    def submit(worker, jobs):
        for job in jobs:
            model = job.spec.model
            call = Event("llm.call", {"model": model, "tokens_input": 100, "tokens_output": 0}, job.id)
            failure = [PermitRequest(job.id, job.id, model, None)]
            inbox.put_nowait(Sent(worker, failure if "down" in model else [call, JobResult(job.id, "done")]))

    def send(worker, method, answers):
        inbox.put_nowait(Sent(worker, [CallFailed(permit, "HTTP 500", False) for permit, _ in answers]))

    pool = Mock(inbox=inbox, submit=submit, send=send, nodes={"node": Mock()})
    pool.nodes["node"].name = "node"
    membership = Mock(
        take_departed=list, take_worker=lambda *_: 0, join=lambda _, scheduler: scheduler.add_node("node", 4, 1000)
    )
    dispatcher = Dispatcher(pool, membership, episode_jobs, {}, {}, sweep, log, Mock())

    async def run():
        running = asyncio.ensure_future(dispatcher.run(Joined(Mock(), 0, [])))
        await asyncio.to_thread(eventually, lambda: episode_jobs.progress.total("done") == 6 or running.done(), 60)

    asyncio.run(run())
    assert [cell.done for cell in episode_jobs.progress.cells.values()] == [0, 6]


JUDGED = """
    import contextlib
    import anyio
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig, get_model
    from inspect_ai.scorer import Score, accuracy, scorer
    from inspect_ai.solver import solver
    from inspect_ai.util import LimitExceededError, time_limit

    @solver
    def agent(seconds, catches, cache):
        async def solve(state, generate):
            with contextlib.suppress(LimitExceededError if catches else ()), time_limit(seconds):
                for _ in range(1 + cache):
                    with contextlib.suppress(Exception):
                        await get_model().generate("Play.", config=GenerateConfig(max_retries=0), cache=cache)
                if seconds:
                    await anyio.sleep_forever()
            return state
        return solve

    @scorer(metrics=[accuracy()])
    def judge():
        async def score(state, target):
            await get_model().generate("Judge.")
            return Score(value=0)
        return score

    @task
    def judged(seconds=None, catches=False, cache=False):
        return Task([Sample("Play.")], solver=agent(seconds, catches, cache), scorer=judge())
"""


@pytest.fixture
def play(monkeypatch, tmp_path):
    """Run one episode in a worker's eval loop, with no Ray. `delays` says how long each permit is held back."""
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "replies"))
    monkeypatch.setattr(Model, "_connection_concurrency", Model._connection_concurrency)
    write("judged.py", JUDGED)

    async def run(reply, delays=(), **params):
        loop, records, waits = EvalLoop(Outbox(), Settings()), [], iter(delays)
        loop.take_over_connections()
        with openai_service(reply) as url:
            spec = CellSpec("judged.py@judged", params, "openai/some-model", {"responses_api": False}, url)
            job = Job(1, "cell", spec, Sample("Play.", id=1), 1, None)
            running = asyncio.ensure_future(loop.run())
            try:
                async with asyncio.timeout(120):
                    await loop.submit(PickledJob(1, "episode", "cell", spec, pickle.dumps(job)))
                    while not any(isinstance(each, JobResult) for each in records):
                        news = await loop.outbox.take(1)
                        records += news
                        for ask in (each for each in news if isinstance(each, PermitRequest)):
                            asyncio.get_running_loop().call_later(next(waits, 0), loop.permits.answer, ask.permit, None)
            finally:
                running.cancel()
                await asyncio.wait([running])
        return next(each for each in records if isinstance(each, JobResult)), records

    return run


async def test_a_judges_success_does_not_hide_the_outage_that_ended_the_agents_work(play):
    result, _ = await play(lambda request: (500, "server_error") if "Play." in str(request) else "Yes.")
    assert (result.status, "was failing (HTTP 500" in str(result.cause)) == ("retry", True)


@pytest.mark.parametrize("catches", [False, True])
async def test_a_time_limit_that_passed_in_waiting_for_a_permit_is_no_score(play, catches):
    result, _ = await play(lambda request: "Yes.", delays=[100], seconds=1, catches=catches)
    assert (result.status, "it ran out of time after losing" in str(result.cause)) == ("retry", True)


async def test_a_judges_wait_does_not_make_an_error_of_an_agent_that_used_up_its_time(play):
    result, _ = await play(lambda request: "Yes.", delays=[0, 1], seconds=5)
    assert (result.status, result.scores) == ("done", {"judge": 0})


async def test_a_reply_from_the_cache_is_not_taken_for_a_call_with_no_answer(play):
    asked = []

    def reply(request):
        asked.append(request)
        return "Yes."

    _, records = await play(reply, cache=True)
    assert (len(asked), [each.succeeded for each in records if isinstance(each, PermitRelease)]) == (2, [True] * 3)


@pytest.mark.parametrize("is_spent", [False, True])
async def test_an_error_that_quotes_a_prompt_about_a_budget_stops_the_model_only_if_another_call_fails(play, is_spent):
    def reply(request):
        return (400, "bad", "Not valid: mind the budget limit") if is_spent or "Play." in str(request) else "Yes."

    _, records = await play(reply)
    assert any(isinstance(each, ModelUnavailable) for each in records) == is_spent


@pytest.mark.ray
def test_a_healthy_model_finishes_beside_a_spent_one_and_one_that_is_down_and_each_is_named():
    mended = []

    def reply(request):
        troubles = {"spent": (429, "billing_not_active"), "down": (500, "server_error")}
        return "Yes." if mended else troubles.get(request["model"], "Yes.")

    with openai_service(reply, models=["spent", "down", "healthy"]) as url:
        command = chatty(url, "-T", "samples=30", "--slots", 1, models="openai/spent,openai/down,openai/healthy")
        command += ["--model-patience", 600]
        with (
            open("told", "w") as told,
            started(BIN / "vmsweep", *command, env=os.environ | KEY, stderr=told) as driver,
        ):
            eventually(lambda: sum(event["status"] == "done" for event in events("out", "episode")) == 30, 300)
            assert "waiting for openai/down (HTTP 500 server_error: No.)" in vmsweep("status", "out").stdout
            mended.append(True)
            assert driver.wait(300) == 1
    assert [(each["completed"], each["errors"]) for each in results("out")] == [(0, 0), (30, 0), (30, 0)]
    assert "billing_not_active" in results("out")[0]["stopped"]
    waiting = [line for line in Path("told").read_text().splitlines() if "waiting for openai/down (HTTP 500" in line]
    assert waiting and not any(" left" in line for line in waiting)
    assert all(line.partition("; doing: ")[0].endswith("; stopped: openai/spent") for line in waiting)


@pytest.mark.ray
@pytest.mark.parametrize("trouble", ["errors", pytest.param("silence", marks=pytest.mark.slow)])
def test_a_model_with_no_success_stops_its_cells_and_they_resume(trouble):
    calls, mended = [], threading.Event()

    def reply(request):
        calls.append(request)
        if len(calls) <= 3 or mended.is_set():
            return "Yes."
        if trouble == "errors":
            return 503, "unheard_of"
        return mended.wait(200) and "Late."

    with openai_service(reply) as url:
        command = chatty(url, "-T", "samples=6", "--slots", 2)
        done = vmsweep(*command, "--model-patience", 0.1, env=KEY, status=1)
        assert "openai/some-model has had no successful call for 0.1 minutes" in done.stderr
        after = done.stderr.partition("for 0.1 minutes")[2].splitlines()
        assert all(" 0 running" in line and " left" not in line for line in after if "episodes done" in line)
        assert [(r["completed"], r["errors"], r["status"]) for r in results("out")] == [(2, 0, "cancelled")]
        mended.set()
        if trouble == "silence":
            vmsweep(*command, env=KEY)
            assert results("out")[0]["completed"] == 6


@pytest.mark.ray
def test_the_summary_counts_full_contexts_and_a_model_that_takes_no_tools_is_stopped():
    def reply(request):
        prompt = request["messages"][0]["content"]
        if request["model"] == "toolless" and prompt.startswith("Sample"):
            return 400, None, "toolless does not support tools"
        return (400, "context_length_exceeded") if prompt == "Sample 1." else "Yes."

    with openai_service(reply, models=["small", "toolless"]) as url:
        command = chatty(url, "-T", "samples=3", models="openai/small,openai/toolless")
        shown = vmsweep(*command, env=KEY, status=1).stdout
    small, toolless = results("out")
    assert (small["limits"], small["completed"], toolless["errors"]) == ({"context": 1}, 3, 0)
    assert "The task offers it tools" in toolless["stopped"]
    assert ("context 1" in shown, "because the model's context was full: 1." in shown) == (True, True)


@pytest.mark.ray
def test_a_grader_that_turns_out_to_have_no_key_stops_the_cell_at_its_first_use():
    task = """
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample
        from inspect_ai.model import get_model
        from inspect_ai.scorer import accuracy, scorer

        @scorer(metrics=[accuracy()])
        def by_sample():
            async def score(state, target):
                await get_model(state.input_text, base_url="http://127.0.0.1:9").generate("Judge.")
            return score

        @task
        def keyless():
            return Task([Sample("openai-api/nokey/grader") for _ in range(40)], scorer=by_sample())
    """
    write("keyless.py", task)
    vmsweep("run", "keyless.py", "--model", "scripted/honest", "--slots", 1, "--out", "out", status=1)
    (result,) = results("out")
    assert (result["attempts"], result["errors"], "Set NOKEY_API_KEY" in result["stopped"]) == (1, 0, True)


@pytest.mark.ray
def test_one_requests_trouble_is_that_episodes_alone_and_never_a_score():
    """The task swallows every error, and its scorer passes everything."""
    seen = Counter()

    def reply(request):
        text = request["messages"][0]["content"]
        seen[text] += 1
        troubles = {
            "Sample 0.": (429, "rate_limit_exceeded", "Request too large for some-model on tokens per min"),
            "Sample 1.": (402, "weight_exceeds_budget"),
            "Sample 2.": (402, "in_flight_budget_exhausted") if seen[text] == 1 else "Yes.",
            "Sample 3.": (500, "server_error"),
        }
        return troubles.get(text, "Yes.")

    with openai_service(reply) as url:
        vmsweep(*chatty(url, "-T", "samples=5", "--set", "generate_args={max_retries: 0}"), env=KEY, status=1)
    samples = logs("out")[0].samples
    assert [bool(sample.scores) for sample in samples] == [False, False, True, False, True]
    assert ["larger than the account" in sample.error.message for sample in samples[:2]] == [True, True]
    assert "was failing (HTTP 500" in samples[3].error.message
    assert (results("out")[0]["stopped"], seen["Sample 2."], len(events("out", "throttle"))) == (None, 2, 1)


@pytest.mark.ray
@pytest.mark.slow
def test_a_time_limit_that_an_outage_used_up_is_no_score():
    with openai_service(lambda request: "Yes." if "Say OK." in str(request) else (500, "server_error")) as url:
        vmsweep(*chatty(url, "-T", "samples=1", "-T", "time_limit=8"), env=KEY, status=1)
    assert [(result["completed"], result["errors"]) for result in results("out")] == [(0, 1)]


@pytest.mark.ray
@pytest.mark.slow
def test_a_scorers_limit_on_connections_leaves_the_agents_theirs():
    write(
        "judged.py",
        """
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample
        from inspect_ai.model import GenerateConfig, get_model
        from inspect_ai.scorer import Score, accuracy, scorer

        @scorer(metrics=[accuracy()])
        def asks():
            async def score(state, target):
                await get_model().generate("Judge.", config=GenerateConfig(max_connections=1))
                return Score(value=1)
            return score

        @task
        def judged():
            return Task([Sample("Play.") for _ in range(32)], scorer=asks())
        """,
    )
    lock, now, most = threading.Lock(), Counter(), Counter()

    def reply(request):
        kind = request["messages"][0]["content"]
        with lock:
            now[kind] += 1
            most[kind] = max(most[kind], now[kind] if most["Judge."] or kind == "Judge." else 0)
        time.sleep(3 if kind == "Play." else 0.02)
        with lock:
            now[kind] -= 1
        return "Yes."

    with openai_service(reply) as url:
        vmsweep("run", "judged.py", *chatty(url, "--slots", 8)[2:], env=KEY)
    assert (most["Play."], most["Judge."]) == (8, 1)


@pytest.mark.ray
@pytest.mark.slow
def test_connections_are_limited_across_actors_and_429s_lower_the_limit():
    lock, now, seen = threading.Lock(), Counter(), []

    def reply(request):
        with lock:
            now["calls"] += 1
            seen.append(now["calls"])
            refuse = len(seen) > 60 and "Sample 63." in str(request) and now["refusals"] < 3
            if refuse:
                now["refusals"] += 1
        time.sleep(0.1)
        with lock:
            now["calls"] -= 1
        return (429, "rate_limit_exceeded") if refuse else "Yes."

    with openai_service(reply) as url:
        vmsweep(*chatty(url, "-T", "samples=64", "-T", "turns=2", "--slots", 64, "--max-connections", 4), env=KEY)
    assert (max(seen), len(events("out", "node")), results("out")[0]["completed"]) == (4, 2, 64)
    assert [event["connections"] <= 2 for event in events("out", "throttle")] == [True]


@pytest.mark.ray
@pytest.mark.parametrize(("status", "code"), [(429, "insufficient_quota"), (403, "no")])
@pytest.mark.slow
def test_a_refusal_stops_that_models_cells_at_the_first_and_they_resume(status, code):
    calls, paid = Counter(), []

    def reply(request):
        calls[request["model"]] += 1
        if "Sample 0." in str(request) and request["model"] == "other-model":
            return 403, "flagged"  # This concerns one prompt only, so it stops nothing.
        return (status, code) if calls["some-model"] > 4 and request["model"] == "some-model" and not paid else "Yes."

    with openai_service(reply) as url:
        command = chatty(
            url, "-T", "samples=20", "-T", "turns=2", "--slots", 1, models="openai/some-model,openai/other-model"
        )
        assert f"cannot be used (HTTP {status})" in vmsweep(*command, env=KEY, status=1).stderr
        stopped, other = results("out")
        # The task swallowed the error, and would have scored its second episode.
        assert (stopped["status"], stopped["completed"], stopped["errors"], stopped["attempts"]) == (
            "cancelled",
            1,
            0,
            2,
        )
        assert (stopped["tokens_wasted"], other["completed"], other["stopped"]) == (100, 20, None)
        assert calls["some-model"] <= 4 + 3  # The client library makes retries of its own.
        assert "cannot be used" in vmsweep(*command, env=KEY, status=2).stderr  # No other model has work left.
        paid.append(True)
        vmsweep(*command, env=KEY)
    assert [(result["completed"], result["stopped"]) for result in results("out")] == [(20, None)] * 2


@pytest.mark.ray
@pytest.mark.slow
def test_waiting_for_a_connection_does_not_use_up_a_time_limit():
    def slow_reply(request):
        time.sleep(1)
        return "Yes."

    with openai_service(slow_reply) as url:
        vmsweep(*chatty(url, "-T", "samples=16", "-T", "time_limit=12", "--max-connections", 1), env=KEY)
    assert [sample.limit for sample in logs("out")[0].samples] == [None] * 16
