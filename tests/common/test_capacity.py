"""Test how cgroup limits are read, from files that imitate the kernel's on a host with 96 cores and 384 GiB."""

import os
import types
from pathlib import Path

import psutil
import pytest

from tests.support.common import write
from vmsweep.common import capacity

GIB = 1 << 30
NO_LIMIT_IN_VERSION_1 = 9223372036854771712
VERSION_2 = "30 24 0:26 / {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = """\
37 36 0:33 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
39 36 0:35 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset
40 36 0:36 {root} {top}/memory rw - cgroup cgroup rw,memory
46 36 0:42 / {top}/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture(autouse=True)
def _large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=384 * GIB))


def cores_and_gib(cgroup, mounts, files, root="/"):
    """Write a fake /proc/self and cgroup tree, and return the cores and GiB of memory that are found in them."""
    top = Path("the cgroups").absolute()
    for name, content in files.items():
        write(top / name, f"{content}\n")
    write("self/cgroup", f"{cgroup}\n")
    others = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
    write("self/mountinfo", others + mounts.format(top=str(top).replace(" ", r"\040"), root=root) + "\n")
    return capacity.cores(Path("self")), capacity.memory_mib(Path("self")) / 1024


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [
        ("400000 100000", 16 * GIB, (4, 16)),
        ("250000 100000", "max", (2, 384)),
        ("50000 100000", GIB // 2, (1, 0.5)),
        ("max 100000", "max", (96, 384)),
        ("20000000 100000", 999 * GIB, (96, 384)),
    ],
)
def test_a_container_has_its_own_limits_and_never_more_than_the_host(cpu, memory, expected):
    assert cores_and_gib("0::/", VERSION_2, {"cpu.max": cpu, "memory.max": memory, "memory.high": "max"}) == expected


def test_the_tightest_limit_above_the_process_counts_and_a_neighbours_does_not():
    files = {"pods/cpu.max": "9000000 100000", "pods/a/cpu.max": "400000 100000", "pods/a/ray/cpu.max": "max 100000"}
    files |= {"pods/a/memory.max": 16 * GIB, "pods/a/ray/memory.high": 12 * GIB}
    files |= {"pods/b/cpu.max": "100000 100000", "pods/b/memory.max": GIB}
    assert cores_and_gib("0::/pods/a/ray", VERSION_2, files) == (4, 12)


@pytest.mark.parametrize(("root", "below"), [("/", "docker/abc"), ("/docker/abc", ".")])
@pytest.mark.parametrize(
    ("quota", "memory", "expected"), [(400000, 16 * GIB, (4, 16)), (-1, NO_LIMIT_IN_VERSION_1, (96, 384))]
)
def test_version_1_is_read_from_the_host_and_from_inside_a_container(root, below, quota, memory, expected):
    files = {f"cpu,cpuacct/{below}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{below}/cpu.cfs_period_us": 100000}
    files[f"memory/{below}/memory.limit_in_bytes"] = memory
    cgroup = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n0::/"
    assert cores_and_gib(cgroup, VERSION_1, files, root) == expected


def test_a_cgroup_that_is_out_of_sight_or_absent_sets_no_limit():
    assert cores_and_gib("0::/../elsewhere", VERSION_2, {"cpu.max": "100000 100000", "memory.max": GIB}) == (96, 384)
    assert (capacity.cores(Path("absent")), capacity.memory_mib(Path("absent"))) == (96, 384 * 1024)


@pytest.mark.parametrize(
    ("cgroup", "mounts", "files"),
    [
        (
            "0::/job",
            VERSION_2,
            {
                "job/memory.max": 8 * GIB,
                "job/memory.current": 7 * GIB,
                "job/memory.stat": f"shmem 9\ninactive_file {GIB}",
            },
        ),
        (
            "4:memory:/job",
            VERSION_1,
            {
                "memory/job/memory.limit_in_bytes": 8 * GIB,
                "memory/job/memory.usage_in_bytes": 7 * GIB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
        ),
    ],
)
def test_free_memory_is_the_least_under_any_limit_and_includes_cached_files(cgroup, mounts, files, monkeypatch):
    cores_and_gib(cgroup, mounts, files)
    for available, free in [(100, 2), (1, 1)]:
        machine = types.SimpleNamespace(total=384 * GIB, available=available * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda machine=machine: machine)
        assert capacity.MemoryGauge(Path("self")).free_mib() == free * 1024
