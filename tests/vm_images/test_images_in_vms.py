"""Test that a container in a real VM sees its image as it would under Docker."""

import json
import struct

import pytest

from tests.support import made_images
from tests.support.common import logs, output, sandboxes, vmsweep, write
from tests.support.made_images import BUSYBOX, busybox, docker_archive, layer, member
from vmsweep.common.errors import InputError

pytestmark = pytest.mark.vm

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()
LOWER = layer(
    member("d/gone", b"1"),
    member("d/kept", b"kept"),
    member("d/replaced/child", b"1"),
    member("opaque/old", b"1"),
    member("remade/old", b"1"),
)


def upper():
    return layer(
        member("./d/.wh.gone", b""),
        member("d/replaced", b"now a file"),
        member("d/twice", b"first"),
        member("d/early", link="d/twice"),
        member("d/twice", b"second"),
        member("d/same", link="d/twice"),
        member("d/to-lower", link="d/kept"),
        member("d/é " + "long" * 40, b"odd name"),
        member("home/far", symlink="../d/é " + "long" * 40),
        member("d/link", symlink="/d/é " + "long" * 40),
        member("d/\udce9-to-lower", link="d/kept"),
        member("opaque/.wh..wh..opq", b""),
        member("opaque/new", b"1"),
        member(".wh.remade", b""),
        member("remade/new", b"1"),
        member("home/app", uid=1000, gid=1000, mode=0o750),
        member("home/app/owned", b"1", uid=123456, gid=654321, mode=0o4755),
        member(
            "capable/grep", BUSYBOX.read_bytes(), mode=0o755, pax_headers={"SCHILY.xattr.security.capability": NET_RAW}
        ),
        member("../../escape", b"stays inside"),
    )


CONFIG = {"User": "app", "WorkingDir": "/home/app", "Env": ["PATH=/bin", "MINE=1"], "Cmd": ["sleep", "inf"]}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with made_images.registry(tmp_path_factory.mktemp("registry")) as running:
        running.push("layered", [busybox(), LOWER, upper(), layer(), layer()], **CONFIG)
        running.push("lower", [busybox(), LOWER], **CONFIG | {"WorkingDir": "/"})
        yield running


async def test_layers_stack_as_in_docker(registry, new_run, monkeypatch):
    monkeypatch.setenv("VMSWEEP_IMAGES", f"top={registry.host}/layered,under={registry.host}/lower")
    text = "services:\n  default: {image: top, network_mode: none}\n  other: {image: under, network_mode: none}"
    async with sandboxes(write("compose.yaml", text)) as boxes:
        box = boxes["default"]
        assert await output(box, "id -un; pwd; echo $MINE") == "app\n/home/app\n1"
        assert await output(box, "ls /d/gone /opaque/* /remade/* 2> /dev/null; true") == "/opaque/new\n/remade/new"
        files = 'cd /d; for f in replaced early twice same to-lower é* /escape; do cat "$f"; echo; done'
        assert (await output(box, files)).splitlines() == [
            "now a file",
            "first",
            "second",
            "second",
            "kept",
            "odd name",
            "stays inside",
        ]
        assert await output(box, "cat /home/far /d/link /d/?-to-lower") == "odd nameodd namekept"
        inodes = (await output(box, "cd /d; stat -c %i twice same kept to-lower")).split()
        assert inodes[0] == inodes[1] != inodes[2] == inodes[3]
        assert await output(box, "stat -c '%u %g %a' . owned /tmp") == "1000 1000 750\n123456 654321 4755\n0 0 1777"
        assert await output(box, "/capable/grep CapPrm /proc/self/status") == "CapPrm:\t0000000000002000"
        assert await output(boxes["other"], "ls /d /opaque") == "/d:\ngone\nkept\nreplaced\n\n/opaque:\nold"


DOCKERFILE = """\
# syntax=docker/dockerfile:1
ARG BASE=base:1
FROM ${BASE} AS first
RUN cat /sys/bus/pci/devices/*/vendor | sort -u > /vendors

FROM base:1
COPY --from=first /vendors /vendors
COPY src /src
RUN rm /d/gone && rm -r /opaque && mkdir /opaque && touch /opaque/new && chown 1000 /src/code
ENV BUILT=yes
WORKDIR /src
"""
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, ComposeService, sandbox

@solver
def run():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", state.input_text])).stdout
        return state
    return solve

@task
def mine():
    in_memory = ComposeConfig(services={"default": ComposeService(image="base:1", network_mode="none")})
    samples = [
        Sample("echo $BUILT; ls -A . /d /opaque; stat -c %u code; cat /vendors"),
        Sample("ls /d", sandbox=("docker", in_memory)),
    ]
    return Task(samples, solver=run(), sandbox="docker")
"""


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_builds_a_bare_dockerfile_in_a_vm_and_honours_a_samples_own_config():
    archive = docker_archive("base.tar", [busybox(), LOWER], Cmd=["sleep", "inf"])
    write("task/task.py", TASK)
    write("task/Dockerfile", DOCKERFILE)
    write("task/src/code", "")
    write("task/src/.env", "KEY=1")
    vmsweep("run", "task/task.py", "--model", "none/none", "--image", f"base:1={archive}", "--out", "out")
    built, plain = (sample.output.completion.split() for sample in logs("out")[0].samples)
    # The vendors are Red Hat and Intel, for QEMU's virtio devices and chipset, which shows that the build ran in a VM.
    assert built == ["yes", ".:", "code", "/d:", "kept", "replaced", "/opaque:", "new", "1000", "0x1af4", "0x8086"]
    assert plain == ["gone", "kept", "replaced"]
    with open("out/manifest.json") as manifest:
        assert json.load(manifest)["images"]["base:1"] == made_images.digest(
            made_images.config_of([busybox(), LOWER], Cmd=["sleep", "inf"])
        )


@pytest.mark.slow
def test_images_build_prepares_images_and_snapshots(registry):
    digest = registry.push("ahead", [busybox()])
    assert vmsweep("images", "build", f"{registry.host}/ahead").stdout == f"{registry.host}/ahead {digest}\n"
    assert vmsweep("images", "build").stdout.startswith("vmsweep/python sha256:")
    listed = {(entry["kind"], entry["name"]) for entry in json.loads(vmsweep("images", "list", "--json").stdout)}
    assert {("image", f"{registry.host}/ahead"), ("snapshot", "vmsweep/python")} <= listed
    assert "--image NAME=OTHER" in vmsweep("images", "build", f"{registry.host}/absent", status=2).stderr


async def test_a_failed_build_shows_its_output(new_run):
    with pytest.raises(InputError, match=r"(?s)The Dockerfile did not build.*what-went-wrong"):
        async with sandboxes(write("Dockerfile", "FROM vmsweep/python\nRUN printf 'what-%s-wrong' went; false")):
            pass
