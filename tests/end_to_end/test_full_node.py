"""A full node gives the same verdicts as an empty one, and pays for no reply twice."""

from collections import Counter

import pytest

from tests.support.common import events, logs, results, vmsweep
from tests.support.machines.small_node import small_node
from tests.support.services.recording_model import recording_model
from tests.support.tasks.replayed_tasks import script_of, scripted_reply, turn_of, with_rows

pytestmark = [pytest.mark.vm, pytest.mark.ray, pytest.mark.slow]

# This passes if the guest has had a core for most of the time by its own clock, as a test with a tight timeout does.
TIMED = """python -c 'import time
began = time.time(), time.process_time()
while time.process_time() - began[1] < 4: pass
print("right" if time.time() - began[0] < 7 else "too slow")'"""


def run(rows, *flags, status=0, prefix=()):
    """Run the rows' commands in VMs. Return what was printed, and how often any one request was made at most."""
    with recording_model(scripted_reply) as service:
        command = ["run", with_rows(rows), "-T", "sandbox=true", "--model", "openai-api/lab/any", "--out", "out"]
        env = {"LAB_API_KEY": "none", "LAB_BASE_URL": service.url}
        done = vmsweep(*command, *flags, env=env, status=status, prefix=prefix)
    asked = Counter((script_of(each)[0], turn_of(each)) for each in service.requests if "tools" in each)
    return done.stdout + done.stderr, max(asked.values())


def test_commands_with_tight_timeouts_pass_though_all_the_vms_are_busy_at_once():
    # Half of the commands begin by sleeping, so that they become busy only after they have been let in.
    run({f"loop{n}": [f"sleep {n % 2 * 10}; {TIMED}"] for n in range(16)}, "--slots", 16)
    assert results("out")[0]["score"] == 1
    assert any(sample.store["vmsweep:vm"].get("paused_seconds") for sample in logs("out")[0].samples)


def test_when_all_the_guests_grow_some_are_moved_and_the_kernel_kills_nothing():
    hold = """python -c 'import time; x = b"x" * 1_300_000_000; open("full", "w"); time.sleep(999)' &"""
    script = ["sleep 20", f"{hold} until [ -e full ]; do sleep 1; done", "sleep 20; echo right"]
    with small_node(gib=6) as node:
        printed, most_asked = run({f"loop{n}": script for n in range(5)}, prefix=node.prefix)
        assert not node.has_hit_its_limit
    (result,) = results("out")
    causes = [event["cause"] for event in events("out", "episode") if event["status"] == "retry"]
    assert set(causes) == {"the VM was lost: it was moved, because its node was running out of memory"}
    assert (result["score"], result["tokens_wasted"], result["resumed"], most_asked) == (1, 0, len(causes), 1)
    assert "it was moved" in printed


def test_an_episode_at_a_default_limit_is_an_error_and_goes_on_once_the_limit_is_raised():
    rows = {"loop": ["echo one", "for size in 1G 1M; do while fallocate -l $size $(mktemp); do :; done; done 2>&1"]}
    printed, most_asked = run(rows, status=1)
    assert ("--vm-limit disk=128g" in printed, results("out")[0]["errors"], most_asked) == (True, 1, 1)
    run(rows, "--vm-limit", "disk=128g")
    (result,) = results("out")
    assert (result["errors"], result["resumed"], result["tokens_wasted"]) == (0, 1, 0)
