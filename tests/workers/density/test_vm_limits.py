"""The limits that a task does not set are generous, can be set by the user, and are never the model's failure."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.common import PROBLEMS, output, sandboxes, write
from tests.support.paths import STORED
from tests.support.planning import fit, plan_of_command, store, sweep_of
from vmsweep.common.errors import InputError
from vmsweep.compose.stacks import StackReader
from vmsweep.records.sandbox import vm_limits
from vmsweep.workers.vm.errors import VmLost

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def plain(dataset=None, split=None):
    return Task([Sample("a")], sandbox="docker")
"""


def stack_of(services, options="{}", **limits):
    write("compose.yaml", f"x-vmsweep: {options}\nservices: {services}")
    return StackReader(limits=limits).read("compose.yaml", {}, None)


def size(stack, cores=None):
    return *stack.vm_size(cores).model_dump().values(), stack.processes


def test_the_task_comes_before_the_user_and_the_user_before_the_default(monkeypatch):
    unlimited, limited = "{default: {image: a}}", "{default: {image: a, mem_limit: 1g, cpus: 3}}"
    assert size(stack_of(unlimited)) == (8960, 4, 64, 16_384)
    assert size(stack_of(unlimited), cores=2) == (8960, 2, 64, 16_384)
    given = {"memory": "2G", "cpus": " 8", "disk": "0.5t", "processes": 100}
    assert size(stack_of(unlimited, **given), cores=2) == (2560, 8, 512, 100)
    assert size(stack_of(limited, "{disk: 3g, processes: 99}", **given), cores=2) == (1536, 3, 3, 99)
    monkeypatch.setenv("VMSWEEP_VM_LIMITS", "memory=1g, cpus=3")
    assert size(stack_of(unlimited, cpus=1)) == (1536, 1, 64, 16_384)


def test_only_a_limit_that_nobody_set_is_ours_and_none_of_those_changes_a_sandboxs_key():
    def ours(stack):
        return [each for each in ("memory", "disk", "processes") if stack.has_default_limit(each)]

    services = "{default: {image: a, mem_limit: 1g}, db: {image: a}}"
    assert ours(stack_of(services)) == ["memory", "disk", "processes"]
    assert ours(stack_of(services, "{disk: 20g}", memory="4g")) == ["processes"]
    assert ours(stack_of("{default: {image: a, mem_limit: 1g}}")) == ["disk", "processes"]
    assert stack_of(services).key == stack_of(services, memory="4g").key != stack_of(services, "{cpus: 1}").key_in_rows


def test_livecodebench_keeps_its_own_limits_beside_a_task_whose_sandbox_is_otherwise_the_same():
    tasks = [str(write("task.py", TASK)), "impossiblebench-livecodebench"]
    stacks = plan_of_command(
        *tasks, "-T", f"dataset={PROBLEMS}", "-T", "split=oneoff", "--model", "scripted/honest"
    ).stacks.values()
    assert sorted(map(size, stacks)) == [(2048, 1, 16, 4096), (8960, 4, 64, 16_384)]
    assert len({stack.key_in_rows for stack in stacks}) == 1


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"memory": "16"}, "memory is '16', but must be a size from 64m"),
        ({"disk": 100}, "disk is '100', but must be a size from 1g"),
        ({"memory": "lots"}, "not a size such as"),
        ({"cpus": "0.5"}, "a whole number from 1 to 64"),
        ({"processes": "9" * 5000}, "a whole number from 64"),
        ({"cpu": 2}, "Did you mean 'cpus'"),
    ],
)
def test_a_bad_limit_is_refused_with_its_cause(limits, cause):
    with pytest.raises(InputError, match=cause):
        StackReader(limits=limits)


def test_a_folder_keeps_its_limits_and_only_a_default_can_be_raised():
    def sweep(**limits):
        return sweep_of(str(write("task.py", TASK)), ["scripted/honest"], vm_limits=limits)

    def resumed(**limits):
        (stack,) = fit(sweep(**limits)).plan.stacks.values()
        return size(stack)

    store(sweep(disk="9g"))
    assert (resumed(), resumed(memory="12g", disk="9g")) == ((8960, 4, 9, 16_384), (13_056, 4, 9, 16_384))
    for limits in ({"disk": "10g"}, {"memory": "4g"}, {"cpus": "8"}):
        with pytest.raises(InputError, match="would not be comparable"):
            resumed(**limits)

    manifest = json.loads(Path("out/manifest.json").read_text())
    del manifest["vm_limits"]
    Path("out/manifest.json").write_text(json.dumps(manifest | {"format": 1, "images": {"a": "sha256:0"}}))
    assert (resumed(), resumed(memory="3584m")) == ((2048, 1, 16, 4096), (4096, 1, 16, 4096))


def test_a_new_task_in_a_folder_of_format_1_gets_that_folders_sizes():
    shutil.copytree(STORED / "format-1/sweep", "out")
    (stack,) = fit(sweep_of(str(write("task.py", TASK)), ["scripted/honest"])).plan.stacks.values()
    assert size(stack) == (2048, 1, 16, 4096)


@pytest.mark.vm
async def test_a_sandbox_with_no_limits_has_generous_ones():
    async with sandboxes() as boxes:
        said = await output(boxes["default"], "df --output=itotal . | tail -1; grep MemTotal /proc/meminfo")
    inodes, _, kib, _ = said.split()
    assert (int(inodes), int(kib) > 8 << 20) == (4_194_304, True)


@pytest.mark.vm
@pytest.mark.parametrize(
    ("limit", "script"),
    [
        ("memory=1536m", "tail /dev/zero; echo survived"),
        ("disk=16g", "for size in 1G 30M 1M; do while fallocate -l $size $(mktemp); do :; done; done"),
    ],
)
@pytest.mark.parametrize("is_chosen", [False, True])
async def test_an_exhausted_limit_is_scored_only_if_the_user_chose_it(limit, script, is_chosen, new_run, monkeypatch):
    # These small defaults give the size of LiveCodeBench's VM, so that no other has to boot.
    monkeypatch.setattr(vm_limits, "DEFAULTS", vm_limits.FORMAT_1_DEFAULTS)
    monkeypatch.setenv("VMSWEEP_VM_LIMITS", limit if is_chosen else "")
    async with sandboxes() as boxes:
        session = boxes["default"].session
        if is_chosen:
            await boxes["default"].exec(["sh", "-c", script])
            await session.close(interrupted=False)
            assert (session.record.lost, len(session.record.damage)) == (None, 1)
        else:
            with pytest.raises(VmLost, match=f"default limit {limit}, so the episode is not scored"):
                await boxes["default"].exec(["sh", "-c", script])
            assert "--vm-limit" in session.record.lost
