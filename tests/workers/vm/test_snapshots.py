"""Test VMs that are restored from a snapshot, and the sandbox provider under a plain `inspect eval`."""

import asyncio
import contextlib
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from inspect_ai.log import read_eval_log

from tests.support.common import BIN, TASKS, alive, descendants, eventually, output, sandboxes, started
from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.sample_record import STORE_KEY
from vmsweep.workers.vm import accelerator, snapshots

pytestmark = pytest.mark.vm


async def test_clones_share_nothing_and_have_their_own_randomness_and_time():
    async with contextlib.AsyncExitStack() as running:
        first, second = [(await running.enter_async_context(sandboxes()))["default"] for _ in range(2)]
        random = [await box.read_file("/proc/sys/kernel/random/uuid") for box in (first, second)]
        assert random[0] != random[1]
        before = time.time()
        now = float(await output(second, "date +%s.%N"))
        assert before - 5 < now < time.time() + 5
        await first.write_file("mine", "1")
        assert await output(first, "ls") == "mine"
        assert await output(second, "ls") == ""


async def test_the_vm_has_no_network_card_and_qemu_no_privilege():
    async with sandboxes() as boxes:
        classes = await output(boxes["default"], "cat /sys/bus/pci/devices/*/class")
        # These PCI classes are bridges, the SCSI and serial controllers, and the balloon. A network card is 0x02.
        assert {line[:4] for line in classes.split()} == {"0x06", "0x01", "0x07", "0x00"}
        qemu = psutil.Process(boxes["default"].session.vm.pid)
        assert 0 not in qemu.uids()
        assert "Seccomp:\t2" in Path(f"/proc/{qemu.pid}/status").read_text()
    await asyncio.to_thread(eventually, lambda: not alive([qemu]), 30)


async def test_the_bundled_image_has_python_git_and_bash():
    async with sandboxes() as boxes:
        versions = await output(boxes["default"], "python -V; git --version; bash --version | head -1")
    assert [line.split()[0] for line in versions.splitlines()] == ["Python", "git", "GNU"]


def test_inspect_eval_needs_no_ray():
    Path("tasks.py").write_text(TASKS.read_text())
    command = ["eval", "tasks.py@in_docker", "--sandbox", "vm", "--model", "scripted/honest", "--no-fail-on-error"]
    subprocess.run([BIN / "inspect", *command, "--sample-id", "files,always lost", "--max-samples", "1"], check=True)
    lost, files = read_eval_log(next(Path("logs").glob("*.eval"))).samples
    assert files.scores["reads_sandbox"].value == "C"
    assert list(files.store[STORE_KEY]["images"]) == ["vmsweep/python"]
    assert "VM was lost" in lost.error.message
    assert not lost.scores


def test_no_vm_outlives_a_killed_owner():
    Path("tasks.py").write_text(TASKS.read_text())
    with started(BIN / "inspect", "eval", "tasks.py@sleeps_in_docker", "--sandbox", "vm", "--model", "none") as owner:
        vms = eventually(lambda: descendants(owner.pid, "qemu"))
    eventually(lambda: not alive(vms), 30)
    assert alive(vms) == []


async def test_emulation_is_used_only_where_kvm_fails_and_it_is_allowed(monkeypatch):
    monkeypatch.delenv("VMSWEEP_ALLOW_EMULATION")
    if await accelerator.why_not_kvm() is None:
        assert await accelerator.choose(allow_emulation=True) == "kvm"
    else:
        assert await accelerator.choose(allow_emulation=True) == "emulation"
        with pytest.raises(InputError, match=r"KVM cannot start a guest on .* pass --allow-emulation"):
            await accelerator.choose(allow_emulation=False)


def test_a_health_check_gets_more_retries_only_in_a_slow_vm():
    service = {"image": "a", "healthcheck": {"test": "true", "retries": 15}}
    assert snapshots.with_patient_health_check(service, 10)["healthcheck"] == {"test": "true", "retries": 150}
    assert snapshots.with_patient_health_check(service, 1) == service
    assert snapshots.with_patient_health_check({"image": "a"}, 10) == {"image": "a"}
