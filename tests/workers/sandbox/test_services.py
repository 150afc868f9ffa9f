"""A compose file's services behave in a real VM as they do under Docker."""

import pytest
from inspect_ai.util import SandboxUnavailableError

from tests.support.common import output, sandboxes, write
from vmsweep.common.errors import InputError

pytestmark = pytest.mark.vm

COMPOSE = """
services:
  setup:
    image: vmsweep/python
    command: sh -c 'echo "$$GREETING" > /shared/index.html'
    environment: ["GREETING=${SAMPLE_METADATA_GREETING}"]
    volumes: [shared:/shared]
    network_mode: none
  web:
    image: vmsweep/python
    init: true
    command: python -m http.server -d /shared 80
    volumes: [shared:/shared]
    depends_on: {setup: {condition: service_completed_successfully}}
    healthcheck: {test: "curl -sf localhost", interval: 600s, start_interval: 3s, start_period: 300s}
  main:
    image: vmsweep/python
    x-default: true
    user: nobody
    group_add: [users, "4242"]
    working_dir: /data
    env_file: settings.env
    volumes: [./data:/data]
    cap_drop: [NET_RAW]
    cap_add: [SYS_NICE]
    security_opt: [no-new-privileges]
    ulimits: {nofile: {soft: 500, hard: 900}}
    pids_limit: 50
    oom_score_adj: 100
  # Root in the guest, from where the real `docker exec` can be run.
  guest: {image: vmsweep/python, privileged: true, pid: host, network_mode: none}
volumes:
  shared:
"""
STATE = """
id; pwd; umask; env | sort; ls /proc/self/fd; cat /proc/self/limits /proc/self/cgroup
grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Sig(Ign|Blk))' /proc/self/status
readlink /proc/self/ns/*; cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max
unshare --user true 2>&1; true
"""


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    write(folder / "data/note", "mounted")
    write(folder / "data/.env", "KEY=1")
    write(folder / "settings.env", "COLOUR=green")
    return write(folder / "django__123.yaml", COMPOSE)


@pytest.fixture
async def boxes(compose):
    async with sandboxes(compose, {"greeting": "hello $HOME"}) as started:
        yield started


async def test_services_are_healthy_share_volumes_and_reach_each_other_by_name(boxes):
    assert list(boxes) == ["main", "web", "guest"]
    assert (
        await output(boxes["main"], "curl -sS web; echo $COLOUR; ls -A; cat note")
        == "hello $HOME\ngreen\nnote\nmounted"
    )


async def test_a_write_to_a_bind_mount_stays_in_the_vm(boxes, compose):
    await boxes["main"].write_file("note", "changed", user="root")
    assert await boxes["main"].read_file("/data/note") == "changed"
    assert (compose.parent / "data/note").read_text() == "mounted"


@pytest.mark.parametrize(
    ("service", "user"), [("main", None), ("main", "root"), ("main", "1234:users"), ("web", None), ("guest", None)]
)
async def test_a_command_is_confined_as_by_docker_exec(boxes, service, user):
    docker = ["nsenter", "-t", "1", "-m", "docker", "exec", *(["--user", user] if user else []), f"sandbox-{service}-1"]
    theirs = await boxes["guest"].exec([*docker, "sh", "-c", STATE])
    ours = await boxes[service].exec(["sh", "-c", STATE], user=user)
    assert theirs.success and "CapBnd" in theirs.stdout
    assert ours.stdout.splitlines() == theirs.stdout.splitlines()
    # A command gets the container's own value. Under crun, `docker exec` passes on that of Docker's shim instead.
    assert await output(boxes[service], "cat /proc/self/oom_score_adj") == ("100" if service == "main" else "0")
    assert ("Seccomp:\t2" in ours.stdout) == (service != "guest")


async def test_stopping_another_service_does_not_break_the_sandbox(boxes):
    with pytest.raises(SandboxUnavailableError, match="service 'web' has stopped"):
        await boxes["web"].exec(["sh", "-c", "kill 1; sleep 600"])
    assert (await boxes["main"].exec(["true"])).success
    assert boxes["main"].session.record.broke is None


async def test_a_service_that_cannot_start_is_named():
    command = r"""[sh, -c, 'printf "no config\033"; exit 3']"""
    text = f"services:\n  default: {{image: vmsweep/python, network_mode: none, command: {command}}}"
    with pytest.raises(InputError, match=r"service default exited with status 3: no config\\x1b"):
        async with sandboxes(write("compose.yaml", text)):
            pass
