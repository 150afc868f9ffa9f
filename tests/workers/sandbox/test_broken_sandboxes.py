"""What an agent does to its sandbox is recorded as its own doing. What the host does to a VM is not."""

import contextlib
import errno
import os
import signal

import pytest
from inspect_ai.util import SandboxUnavailableError, override_sandbox_output_limit

from tests.support.common import output, sandboxes, write
from vmsweep.workers.vm import machine
from vmsweep.workers.vm.errors import VmLost

pytestmark = pytest.mark.vm

# The limits add up to LiveCodeBench's VM, so that no other size has to boot.
SMALL = """
x-vmsweep: {cpus: 1, disk: 16g, processes: 4096}
services:
  default: {image: vmsweep/python, init: true, network_mode: none, mem_limit: 256m, pids_limit: 64}
  guest: {image: vmsweep/python, privileged: true, pid: host, network_mode: none, mem_limit: 1280m}
"""


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    return write(tmp_path_factory.mktemp("task") / "compose.yaml", SMALL)


@pytest.fixture(scope="module")
async def neighbour(compose):
    async with sandboxes(compose) as boxes:
        yield boxes["default"]


@pytest.fixture
async def boxes(compose, neighbour, monkeypatch):
    monkeypatch.setattr(machine, "PATIENCE", dict.fromkeys(machine.PATIENCE, 15))
    async with sandboxes(compose) as started:
        yield started
    assert await output(neighbour, "echo unharmed") == "unharmed"


async def record_after(boxes, script, service="default"):
    """Run the script, close the session and return the sandbox's record."""
    with contextlib.suppress(SandboxUnavailableError, TimeoutError):
        await boxes[service].exec(["bash", "-c", script], timeout=120 if ":|:" not in script else 8)
    await boxes[service].session.close(interrupted=False)
    return boxes[service].session.record


@pytest.mark.parametrize(
    ("service", "script", "broke", "damage"),
    [
        ("default", "true", None, []),
        ("default", "kill 1; sleep 60", "its container stopped", []),
        ("default", "rm -rf /bin", "/bin/sh was removed", ["/bin/sh was removed"]),
        ("default", "tail /dev/zero", None, ["it ran out of memory"]),
        ("default", ":(){ :|:& }; : ; exec sleep 60", None, ["it ran out of processes"]),
        ("guest", "echo o > /proc/sysrq-trigger; sleep 60", "the guest halted", []),
        ("guest", "echo c > /proc/sysrq-trigger", "the guest halted", []),
    ],
    ids=["nothing", "kills init", "deletes bin", "memory hog", "fork bomb", "powers off", "panics"],
)
async def test_the_cause_is_recorded(boxes, service, script, broke, damage):
    record = await record_after(boxes, script, service)
    assert (record.broke, record.damage, record.lost) == (broke, damage, None)


async def test_an_output_flood_is_cut_and_recorded(boxes):
    with override_sandbox_output_limit(1000, "exec"), pytest.raises(TimeoutError):
        await boxes["guest"].exec(["sh", "-c", "yes > /dev/ttyS0 & yes"], timeout=4)
    record = await record_after(boxes, "true")
    assert (record.outputs_cut, record.broke) == (1, None)


async def test_a_full_disk_gives_an_error_and_is_recorded(boxes):
    await boxes["default"].exec(
        [
            "sh",
            "-c",
            "for size in 1G 30M 1M; do while fallocate -l $size $(mktemp); do :; done; done; cat /dev/zero > rest",
        ]
    )
    with pytest.raises(OSError) as full:
        await boxes["default"].write_file("more", b"x" * 5_000_000)
    assert full.value.errno == errno.ENOSPC
    assert (await record_after(boxes, "true")).damage == ["its disk is full"]


async def test_a_guest_that_stalls_under_a_command_with_no_timeout_is_ended(boxes):
    with pytest.raises(SandboxUnavailableError, match="the guest stalled: no answer to ping"):
        await boxes["guest"].exec(["sh", "-c", "kill -STOP $(pgrep -f 'm agent$')"])
    assert boxes["guest"].session.vm.process.returncode is not None


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
async def test_qemu_killed_or_frozen_on_the_host_is_our_failure(boxes, signum, monkeypatch):
    monkeypatch.setattr(machine, "MONITOR_SECONDS", 3)
    session = boxes["default"].session
    os.killpg(session.vm.process.pid, signum)
    with pytest.raises(VmLost):
        await boxes["default"].exec(["sleep", "60"])
    with pytest.raises(VmLost, match="The sandbox's VM was lost"):
        await session.close(interrupted=False)
    assert session.record.broke is None
