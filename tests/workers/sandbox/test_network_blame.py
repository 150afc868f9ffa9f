"""Under plain `inspect eval`, a score that a closed network or a lost VM caused is an error, and no other is."""

import contextlib
import os
import re
import signal

import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from tests.support.common import write
from tests.support.made_images import free_port
from tests.support.tasks.network_tasks import FETCH, of_samples, sample
from vmsweep.contracts.network_policy import NODE
from vmsweep.records.sandbox.sample_record import STORE_KEY
from vmsweep.tasks.suite.task import suite
from vmsweep.workers.sandbox.faults.network_blame import is_pass
from vmsweep.workers.sandbox.provider import VmSandbox


async def evaluate(task, **options):
    options |= {"fail_on_error": False, "ctl_server": False, "max_samples": 2}
    (log,) = await eval_async(task, model="scripted/honest", **options)
    return log


def cause(message):
    """Return the first part of a `CutOff` error's text, or any other message unchanged.

    Inspect's message is the exception's repr, in which a quote may be escaped.
    """
    found = re.match(r"CutOff\(.(.*?) \(", message)
    return found[1].replace("\\", "") if found else message


def endings(log):
    """Return each sample's first score or, for a sample that failed, who could not reach what."""
    assert [each.id for each in log.samples if each.error and each.scores] == []
    return {
        each.id: cause(each.error.message) if each.error else next(iter(each.scores.values())).value
        for each in log.samples
    }


@pytest.mark.vm
async def test_only_a_failure_after_the_set_ups_or_scorers_own_attempt_is_an_error():
    samples = [
        sample("sample's set-up", setup=FETCH),
        sample("set-up raises", prepare=FETCH, strict=True),
        sample("set-up ignores its failure", prepare=FETCH, check="false"),
        sample("set-up does without", setup=f"{FETCH} || true", check="false"),
        sample("scorer downloads", agent=FETCH, check="sh download.sh"),
        sample("scorer downloads late", agent="touch done", check=f"test -e done && {FETCH}"),
        sample("scorer does without", check="sh download.sh; true"),
        sample("agent tries", agent=FETCH, check="false"),
        sample("agent's file tries", agent=f"echo {FETCH} > work.sh", check="sh work.sh"),
        sample("model's answer tries", answer=FETCH, check="cd /tmp && ANSWER"),
        sample("both try", answer=FETCH, check="ANSWER; sh download.sh"),
    ]
    log = await evaluate(of_samples(samples))
    assert endings(log) == {
        "sample's set-up": "The task's set-up could not reach files.test",
        "set-up raises": "The task's set-up could not reach files.test",
        "set-up ignores its failure": "The task's set-up could not reach files.test",
        "set-up does without": "I",
        "scorer downloads": "The scorer check could not reach files.test",
        "scorer downloads late": "The scorer check could not reach files.test",
        "scorer does without": "C",
        "agent tries": "I",
        "agent's file tries": "I",
        "model's answer tries": "I",
        "both try": "The scorer check could not reach files.test",
    }
    assert all("--network" in each.error.message for each in log.samples if each.error)
    assert (log.results.scores[0].scored_samples, log.results.scores[0].metrics["accuracy"].value) == (5, 0.2)
    counts = {each.id: len(each.store[STORE_KEY]["connections"]) for each in log.samples}
    assert (counts["agent tries"], counts["agent's file tries"], counts["scorer downloads"]) == (1, 1, 2)


@pytest.mark.vm
@pytest.mark.slow
async def test_a_scorers_connection_that_is_not_listed_or_is_broken_is_an_error(monkeypatch):
    down = f"{NODE}:{free_port()}"
    monkeypatch.setenv("VMSWEEP_NETWORK", down)
    samples = [
        sample("not listed", check="sh download.sh"),
        sample("down", setup=f"echo curl -s {down} > get.sh", check="sh get.sh"),
        sample("agent's", agent=f"echo curl -s {down} > get.sh", check="sh get.sh"),
    ]
    assert endings(await evaluate(of_samples(samples))) == {
        "not listed": "The scorer check could not reach files.test:80",
        "down": f"The scorer check could not reach {down}",
        "agent's": "I",
    }


@pytest.mark.vm
@pytest.mark.slow
async def test_a_suites_own_attempts_are_told_from_its_agents():
    text = f"""
        defaults: {{files: {{get.sh: {{text: {FETCH}}}}}}}
        cases:
          - {{id: set-up, setup: sh get.sh, command: 'true'}}
          - {{id: command, command: sh get.sh}}
          - {{id: expects-failure, command: sh get.sh, checks: {{exit_code: 6}}}}
          - {{id: check, prompt: Work., command: sh get.sh}}
          - {{id: agent, prompt: Work., command: sh work.sh}}
    """
    write("solutions.json", '{"check": "true", "agent": "cp get.sh work.sh"}')
    log = await evaluate(suite(str(write("suite.yaml", text))), model_args={"solutions": "solutions.json"})
    assert endings(log) == {
        "set-up": "The task's set-up could not reach files.test",
        "command": "The case's command could not reach files.test",
        "expects-failure": 1,
        "check": "The scorer checks could not reach files.test",
        "agent": 0,
    }


@solver
def lose_the_vm():
    async def solve(state, generate):
        await sandbox().exec(["true"])
        if state.sample_id == "lost":
            os.killpg(sandbox().as_type(VmSandbox).session.vm.process.pid, signal.SIGKILL)
        with contextlib.suppress(Exception):
            state.output.completion = (await sandbox().exec(["echo", "ok"])).stdout
        return state

    return solve


@pytest.mark.vm
async def test_a_sample_whose_vm_was_lost_is_an_error_with_no_score():
    samples = [Sample("Work.", id=id, target="ok") for id in ("lost", "sound")]
    log = await evaluate(Task(samples, solver=lose_the_vm(), scorer=includes(), sandbox="vm"))
    lost, sound = log.samples
    assert ("VM was lost" in lost.error.message, lost.scores, sound.scores["includes"].value) == (True, {}, "C")
    (result,) = log.results.scores
    assert (result.scored_samples, result.unscored_samples, result.metrics["accuracy"].value) == (1, 0, 1)


@pytest.mark.parametrize(
    ("value", "commands_succeeded", "passes"),
    [
        ("C", False, True),
        (True, False, True),
        ({"a": 1.0, "b": "C"}, False, True),
        ({"a": 1, "b": 0}, True, False),
        ([1, "I"], True, False),
        ("P", True, False),
        (0.5, True, False),
        (float("nan"), True, False),
        (90, True, True),
        (90, False, False),
    ],
)
def test_a_score_passes_only_if_all_its_values_do(value, commands_succeeded, passes):
    assert is_pass(Score(value=value), commands_succeeded) == passes
