"""Connections, refusals and budgets."""

import json
import threading
import time
from collections import Counter

import httpx
import openai
import pytest
from inspect_ai.model import ModelCost

from tests.support import TASKS, events, logs, openai_service, results, vmsweep, write
from vmsweep.driver.budget import Budget
from vmsweep.driver.throttle import Throttle
from vmsweep.records import service

KEY = {"OPENAI_API_KEY": "test-key"}


def chatty(url, *more, models="openai/some-model"):
    service = ["--model", models, "--model-base-url", url, "-M", "responses_api=false"]
    return ["run", f"{TASKS}@chatty", *service, "--out", "out", *more]


def asking(count, most=None):
    throttle = Throttle(most)
    for number in range(count):
        throttle.ask((number % 3, number), "m", None)
    return throttle


def test_a_limit_holds_over_all_workers_and_a_lost_one_gives_its_permits_back():
    throttle = asking(9, most=4)
    throttle.ask((0, 99), "other", None)
    assert list(throttle.grants()) == [(0, 0), (1, 1), (2, 2), (0, 3), (0, 99)]
    throttle.release_worker(0)
    assert list(throttle.grants()) == [(1, 4), (2, 5)]


def test_a_burst_of_429s_halves_the_limit_once_and_it_grows_back_to_its_cap():
    throttle = asking(500, most=8)
    held = list(throttle.grants())
    assert [throttle.throttled(permit) for permit in held] == [("m", 4), *[None] * 7]
    seen = []
    for _ in range(200):
        throttle.release(held.pop(0))
        held += throttle.grants()
        seen.append(len(held))
    assert (seen[:8], seen[-1], max(seen)) == ([7, 6, 5, 4, 4, 4, 4, 4], 8, 8)


@pytest.mark.parametrize(
    ("status", "text", "advice"),
    [
        (401, "", "Check KEY"),
        (402, "", "used up"),
        (404, "", "does not know this model"),
        (429, "insufficient_quota", "used up"),
        (400, "Your credit balance is too low to access the API", "used up"),
        (429, "Rate limit reached", None),
        (400, "prompt is too long", None),
        (500, "insufficient_quota", None),
    ],
)
def test_only_what_would_fail_every_call_is_a_refusal(status, text, advice):
    response = httpx.Response(status, request=httpx.Request("POST", "http://127.0.0.1"))
    found = service.refusal("m", ["KEY"], openai.APIStatusError("No.", response=response, body={"error": text}))
    assert found is None if advice is None else advice in found


def test_a_budget_counts_each_running_episode_as_an_average_one():
    budget = Budget(tokens=1000)
    budget.add_finished(400, 0, whole=True)
    budget.add_running(1, 10, 0)
    assert budget.turn() == "now"
    budget.add_running(1, 0, 0)
    assert budget.turn() == "later"
    budget.add_running(0, 590, 0)
    assert (budget.turn(), budget.spent) == ("never", (1000, 0))


def test_rounding_cannot_leave_a_budget_neither_spent_nor_open():
    budget = Budget(dollars=1)
    budget.add_running(0, 0, -1e-16)
    budget.add_finished(0, 1, whole=True)
    assert budget.turn() == "never"


def test_cached_tokens_have_their_own_prices():
    prices = {"m": ModelCost(input=10, output=100, input_cache_write=20, input_cache_read=1)}
    call = {
        "model": "m",
        "tokens_input": 6000,
        "tokens_output": 10,
        "tokens_cache_read": 3000,
        "tokens_cache_write": 1000,
    }
    assert Budget(prices=prices).price(call) == pytest.approx(0.02 + 0.001 + 0.003 + 0.02)


@pytest.mark.ray
@pytest.mark.slow
def test_connections_are_limited_across_actors_and_429s_lower_the_limit():
    lock, now, seen = threading.Lock(), Counter(), []

    def reply(request):
        with lock:
            now["calls"] += 1
            seen.append(now["calls"])
            now["refusals"] += (refuse := len(seen) > 60 and "Sample 63." in str(request) and now["refusals"] < 3)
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
            return 403, "flagged"  # one prompt's trouble, which stops nothing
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
        assert calls["some-model"] <= 4 + 3  # the client's own retries
        assert "cannot be used" in vmsweep(*command, env=KEY, status=2).stderr  # no other model has work left
        paid.append(True)
        vmsweep(*command, env=KEY)
    assert [(result["completed"], result["stopped"]) for result in results("out")] == [(20, None)] * 2


@pytest.mark.ray
@pytest.mark.slow
def test_waiting_for_a_connection_does_not_use_up_a_time_limit():
    with openai_service(lambda request: time.sleep(1) or "Yes.") as url:
        vmsweep(*chatty(url, "-T", "samples=16", "-T", "time_limit=12", "--max-connections", 1), env=KEY)
    assert [sample.limit for sample in logs("out")[0].samples] == [None] * 16


@pytest.mark.ray
@pytest.mark.slow
def test_a_budget_stops_the_sweep_with_whole_paired_episodes_and_counts_earlier_runs():
    price = {"input": 1e6, "output": 0, "input_cache_write": 0, "input_cache_read": 0}
    write("prices.json", json.dumps({"scripted/honest": price, "scripted/wrong": price}))
    command = [
        "run",
        f"{TASKS}@chatty",
        "-T",
        "samples=50",
        "--model",
        "scripted/honest,scripted/wrong",
        "--out",
        "out",
    ]
    command += ["--slots", 2]
    assert "Raise --token-budget" in vmsweep(*command, "--token-budget", "100", status=1).stderr
    assert [(r["completed"], r["attempts"], r["status"]) for r in results("out")] == [(5, 5, "cancelled")] * 2
    assert [[sample.id for sample in log.samples] for log in logs("out")] == [[1, 2, 3, 4, 5]] * 2
    vmsweep(*command, "--cost-budget", 48, "--model-cost-config", "prices.json", status=1)
    assert [(result["completed"], result["cost"]) for result in results("out")] == [(8, 24)] * 2
    assert "$24.00" in vmsweep("status", "out").stdout
