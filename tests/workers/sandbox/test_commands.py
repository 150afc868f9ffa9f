"""Commands in a real VM cope with timeouts, cancellation, floods of output and odd input."""

import asyncio
import errno
import hashlib
import os
import random

import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import SandboxTimeoutError, SandboxUserUnsupportedError, override_sandbox_output_limit, sandbox

from tests.support.common import output, sandboxes

pytestmark = pytest.mark.vm


@pytest.fixture
async def box():
    async with sandboxes() as boxes:
        yield boxes["default"]


async def test_a_timeout_ends_all_that_the_command_started_and_nothing_else(box):
    await output(box, "setsid sleep 701 > /dev/null 2>&1 &")
    script = (
        "trap '' TERM; (setsid env -i sh -c 'trap \"\" TERM; touch /tmp/up; exec sleep 702' &); echo so far; sleep 703"
    )
    with pytest.raises(SandboxTimeoutError) as timeout:
        await box.exec(["sh", "-c", script], timeout=5)
    assert (timeout.value.reason, timeout.value.truncated_output) == ("command", "so far\n")
    assert await output(box, "ls /tmp/up; pgrep -ax sleep | cut -d' ' -f3") == "/tmp/up\n701"


async def test_a_cancelled_command_is_ended(box):
    running = asyncio.ensure_future(box.exec(["sleep", "700"]))
    await output(box, "until pgrep -x sleep; do :; done", timeout=120)
    running.cancel()
    assert await output(box, "while pgrep -x sleep > /dev/null; do :; done; echo gone", timeout=120) == "gone"


async def test_a_server_left_in_the_background_neither_blocks_nor_dies(box):
    assert await output(box, "(sleep 4; echo late; touch /tmp/lived; sleep 700) & echo now", timeout=120) == "now"
    await output(box, "until [ -e /tmp/lived ]; do sleep 0.2; done", timeout=120)


@pytest.mark.parametrize("count", [160, pytest.param(3000, marks=pytest.mark.slow)])
async def test_commands_32_at_once_each_run_exactly_once(box, count):
    async def lane(first):
        for number in range(first, count, 32):
            assert await output(box, f"echo {number} >> lines; echo {number}") == str(number)

    await asyncio.gather(*map(lane, range(32)))
    assert sorted(map(int, (await box.read_file("lines")).split())) == list(range(count))


async def test_long_output_keeps_its_end_as_on_docker(box):
    with override_sandbox_output_limit(100_000, "exec"):
        result = await box.exec(["sh", "-c", "seq 200000; seq 5 >&2"])
        with pytest.raises(SandboxTimeoutError) as timeout:
            await box.exec(["yes"], timeout=3)
    assert (len(result.stdout), result.stdout[-14:], result.stderr) == (100_000, "199999\n200000\n", "1\n2\n3\n4\n5\n")
    assert len(timeout.value.truncated_output) == 100_000


async def test_bytes_that_are_not_text_go_in_intact_and_come_out_replaced(box):
    data = random.Random(1).randbytes(300_000)
    assert (await box.exec(["cat"], input=data)).stdout == data.decode(errors="replace")
    assert (await box.exec(["sha256sum"], input=data)).stdout.startswith(hashlib.sha256(data).hexdigest())
    assert (await box.exec(["sh", "-c", r"printf '\342\202'; sleep 0.3; printf '\254\342'"])).stdout == "€\ufffd"


@pytest.mark.slow
async def test_many_commands_at_once_each_keep_all_of_a_long_stderr(box):
    await box.write_file("big", "e" * 102_400)
    ran = await asyncio.gather(*(box.exec(["sh", "-c", "cat big >&2"]) for _ in range(100)))
    assert {result.stderr for result in ran} == {"e" * 102_400}


async def test_a_command_that_never_reads_its_input_succeeds(box):
    assert (await box.exec(["true"], input=b"x" * 2_000_000)).success


async def test_a_command_that_cannot_start_is_an_ordinary_failure(box):
    await box.write_file("empty", "")
    await output(box, "chmod +x empty")
    for command, options, code, named in [
        (["absent"], {}, 127, "absent"),
        (["true"], {"cwd": "nowhere"}, 127, "nowhere"),
        (["./empty"], {}, 126, "format"),
        (["echo", "a\0b"], {}, 126, "null"),
        (["echo", "x" * 200_000], {}, 126, "too long"),
        (["true"], {"user": "ghost"}, 126, "ghost"),
    ]:
        result = await box.exec(command, **options)
        assert (result.returncode, named in result.stderr) == (code, True), result
    with pytest.raises(SandboxUserUnsupportedError):
        await box.read_file("empty", user="ghost")


async def test_special_files_give_errors_and_not_hangs(box):
    await output(box, "mkfifo pipe")
    assert await box.read_file("pipe") == ""
    with pytest.raises(OSError) as full:
        await box.write_file("/dev/full", "x")
    assert full.value.errno == errno.ENOSPC
    with pytest.raises(OSError):
        await box.write_file("pipe", "x")


async def test_a_change_of_accounts_is_seen_at_once(box):
    await output(box, "echo ann:x:1500:1500::/home/ann:/bin/sh >> /etc/passwd")
    assert await output(box, "id -G; echo $HOME", user="ann") == "1500\n/home/ann"
    await output(box, "echo crew:x:1600:ann >> /etc/group")
    assert await output(box, "id -G", user="ann") == "1500 1600"


@pytest.mark.slow
async def test_inspects_tools_work_offline():
    calls = [
        ("bash", {"command": "cat given made"}),
        ("python", {"code": "print(6 * 7)"}),
        ("text_editor", {"command": "str_replace", "path": "/workspace/given", "old_str": "one", "new_str": "uno"}),
        ("bash_session", {"action": "type_submit", "input": "X=$(cat given); echo ${X}-again"}),
    ]
    replies = [ModelOutput.for_tool_call("m", *call) for call in calls] + [ModelOutput.from_content("m", "Done.")]
    for reply in replies:
        reply.usage = ModelUsage()

    @solver
    def remote():
        async def solve(state, generate):
            state.metadata["remote"] = (await sandbox().exec_remote(["cat", "given"], stream=False)).stdout
            return state

        return solve

    task = Task(
        [Sample("Go.", files={"given": "one"}, setup="echo two > made")],
        solver=[use_tools(bash(), python(), text_editor(), bash_session()), generate(), remote()],
        sandbox="vm",
    )
    (log,) = await eval_async(task, model=get_model("mockllm/m", custom_outputs=replies), ctl_server=False)
    assert log.status == "success", log.error
    (sample,) = log.samples
    said = [message for message in sample.messages if message.role == "tool"]
    assert [message.error for message in said] == [None] * 4
    assert [message.text for message in said[:2]] == ["onetwo\n", "42\n"]
    assert "uno-again" in said[3].text
    assert sample.metadata["remote"] == "uno"


@pytest.mark.slow
async def test_hundreds_of_restores_of_one_snapshot_have_fresh_randomness_and_leak_no_descriptors():
    seen = set()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(300):
        async with sandboxes() as boxes:
            seen.add(await output(boxes["default"], "head -c 16 /dev/urandom | od -An -x"))
    assert len(seen) == 300
    assert len(os.listdir("/proc/self/fd")) < before + 20
