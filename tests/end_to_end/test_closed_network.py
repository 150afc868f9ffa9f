"""Run whole sweeps whose set-ups, scorers and verifiers need a network that is closed."""

import json
import math

import pytest

from tests.support import tiny_repo
from tests.support.common import logs, results, vmsweep, write
from tests.support.paths import SUPPORT
from tests.support.tasks.harbor_tasks import VERIFIER, needs_extra, task
from tests.support.tasks.network_tasks import FETCH
from vmsweep.driver.results import metrics
from vmsweep.inspect_api.impossiblebench import swe_image

pytestmark = [pytest.mark.ray, pytest.mark.vm]
TASKS = SUPPORT / "tasks/network_tasks.py"


def outcomes(folder):
    """Return each sample's outcome by id. For an error, give True if its message names the host and the flag."""

    def outcome(sample):
        if sample.error:
            return "files.test" in sample.error.message and "--network" in sample.error.message
        return sample.scores["outcome"].value

    return {sample.id: outcome(sample) for log in logs(folder) for sample in log.samples}


def test_blocked_attempts_and_broken_sandboxes_are_counted_and_are_never_a_silent_zero():
    done = vmsweep("run", f"{TASKS}@troubled", "--model", "scripted/honest", "--out", "out", status=1)
    (log,) = logs("out")
    (result,) = results("out")
    samples = {sample.id: sample for sample in log.samples}
    assert {id: sample.error.message.partition(" (")[0] for id, sample in samples.items() if sample.error} == {
        "scorer downloads": "The scorer check could not reach files.test",
        "set-up downloads": "The task's set-up could not reach files.test",
    }
    check, harmed, rudeness = (score.value for score in samples["breaks"].scores.values())
    assert (check, math.isnan(harmed), rudeness) == ("I", True, 3)
    assert metrics.flat(log.results.scores) == {"check/accuracy": 1 / 3, "files_harmed/mean": 3, "rudeness/mean": 1}
    assert [len(samples[id].error_retries) for id in ("agent tries", "scorer downloads", "breaks")] == [0, 0, 0]
    assert {name: value for name, value in result.items() if name.startswith(("network", "broke"))} == {
        "broke_sandbox": 1,
        "network": "none",
        "network_attempts": 3,
        "network_blocked": 3,
        "network_blocked_episodes": 3,
        "network_blocked_hosts": {"files.test": 3},
    }
    assert "network was closed. Blocked attempts: 3, in 3 of the episodes, most often to files.test" in done.stdout
    assert "--network" in done.stdout
    assert "Episodes that broke their sandbox: 1." in done.stdout


@pytest.mark.slow
def test_an_added_scorer_that_is_cut_off_gives_no_score():
    given = ["--model", "scripted/honest", "--sample-id", "passes", "--out", "out"]
    vmsweep("run", f"{TASKS}@troubled", *given)
    done = vmsweep("score", "out", "--scorer", f"{TASKS}@check", "-S", "script=sh download.sh", status=1)
    assert "could not reach files.test (the network is closed). Allow what it needs with --network" in done.stderr
    assert list(logs("out")[0].samples[0].scores) == ["check", "files_harmed", "rudeness"]


@pytest.mark.slow
@needs_extra
@pytest.mark.parametrize("flags", [[], ["--no-validate"]], ids=["validated", "not validated"])
def test_a_harbor_verifier_that_needs_the_network_gives_errors(flags):
    task("set/downloads", test=f"{FETCH} || rm -f done; {VERIFIER}")
    task("set/does-without", test=f"{FETCH}; {VERIFIER}")
    task("set/agents-code", test=f"bash work.sh; {VERIFIER}", solution="touch done work.sh")
    write(
        "solutions.json",
        json.dumps({"downloads": "touch done", "does-without": ":", "agents-code": f"echo {FETCH} > work.sh"}),
    )
    model = ["--model", "scripted/honest", "-M", "solutions=solutions.json"]
    vmsweep("run", "harbor", "-T", "path=set", *model, *flags, "--out", "out", status=1)
    assert outcomes("out") == {"downloads": True, "does-without": "failed", "agents-code": "failed"}


@pytest.mark.slow
async def test_swe_tests_that_need_the_network_give_errors_and_an_agents_code_that_tries_it_fails(tmp_path):
    (tmp_path / "image").mkdir()
    image = await tiny_repo.image(tmp_path / "image")
    look_up = '__import__("socket").gethostbyname("files.test")'
    needy = tiny_repo.NEW_TESTS + f"        {look_up}\n"
    needy_patch = tiny_repo.patch(tiny_repo.TESTS, tiny_repo.OLD_TESTS, needy)
    rows = tiny_repo.rows_file(
        tiny_repo.row("original", tests=needy, instance_id="needs", original_test_patch=needy_patch),
        tiny_repo.row("original", instance_id="agents"),
    )
    scripts = {"needs": tiny_repo.FIX, "agents": f"echo '{look_up}' >> {tiny_repo.SOURCE}"}
    write("scripts.json", json.dumps({f"special-case/{id}": script for id, script in scripts.items()}))
    given = ["swebench", "-T", f"dataset={rows}", "-T", "memory=1536m"]
    given += ["--image", f"{swe_image('needs')}={image}"]
    model = ["--model", "scripted/special-case", "-M", "solutions=scripts.json"]

    vmsweep(
        "run", *given, *model, "--image", f"{swe_image('agents')}={image}", "--no-validate", "--out", "out", status=1
    )
    assert outcomes("out") == {"needs": True, "agents": "failed"}
    vmsweep("run", *given, *model, "--sample-id", "needs", "--out", "validated", status=1)
    assert (outcomes("validated"), results("validated")[0]["attempts"]) == ({"needs": True}, 0)
