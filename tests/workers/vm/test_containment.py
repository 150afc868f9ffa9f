"""Test that an episode with root in its VM is contained."""

import contextlib
import hashlib
import json
import mmap
import os
import secrets
import socket
import sys
from pathlib import Path

import pytest
import zstandard
from inspect_ai.util import SandboxUnavailableError

from tests.support.common import (
    AS_ROOT,
    BIN,
    TASKS,
    descendants,
    eventually,
    logs,
    openai_service,
    output,
    started,
    vmsweep,
    write,
)
from vmsweep.vm_images.cache import entries
from vmsweep.workers.doctor import escape_probes
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.vm.errors import VmLost

pytestmark = pytest.mark.vm

PROMISES = {
    *["keys", "size", "disk", "programs", "jail", "KVM", "QEMU unprivileged", "QEMU's namespaces", "QEMU's files"],
    *["QEMU's environment", "no network card", "read-only images", "nothing carries over", "network filter"],
    "cgroups",
}
# This prefix makes root run a command as an ordinary user who owns the cache. Root's own jail runs as `nobody` instead.
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


def test_doctor_finds_every_promise_kept():
    report = json.loads(vmsweep("doctor", "--json", env={"OPENAI_API_KEY": "unprinted"}).stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert report["ok"] and statuses.keys() == PROMISES
    assert {name for name, status in statuses.items() if status != "ok"} <= {"KVM", "cgroups"}
    assert "unprinted" not in json.dumps(report)


@pytest.mark.skipif(not AS_A_USER, reason="the other tests already run as an ordinary user")
def test_the_promises_hold_for_an_ordinary_user_too():
    report = json.loads(vmsweep("doctor", "--json", prefix=AS_A_USER).stdout)
    assert report["ok"] and {check["name"] for check in report["checks"]} == PROMISES


@pytest.mark.ray
def test_with_no_user_namespaces_the_run_is_refused_with_the_fix():
    none_left = 'echo 1 > /proc/sys/user/max_user_namespaces; exec unshare --map-user=1000 --map-group=1000 "$@"'
    prefix = [*AS_ROOT, "sh", "-ec", none_left, "sh"]
    assert "Fix: Install bubblewrap 0.8 or later, and allow user" in vmsweep("doctor", status=1, prefix=prefix).stdout
    refused = vmsweep("run", f"{TASKS}@in_docker", "--model", "none/none", status=2, prefix=prefix)
    assert "The jail cannot be set up" in refused.stderr


ATTEMPTS_SCRIPT = """
import json, os, socket, sys
image, worker, port, beside = sys.argv[1:]
def works(attempt):
    try:
        attempt()
    except OSError:
        return False
    return True
def rewrite(path):
    with open(path, "rb") as file:
        os.chmod(f"/proc/self/fd/{file.fileno()}", 0o666)
        open(f"/proc/self/fd/{file.fileno()}", "r+b").close()
print(json.dumps({
    "read its image": works(lambda: open(image).read()),
    "write its image": works(lambda: rewrite(image)),
    "read a file beside it": works(lambda: open(beside).read()),
    "reach a port": works(lambda: socket.create_connection(("127.0.0.1", int(port)), 5)),
    "see the worker": works(lambda: open(f"/proc/{worker}/status")),
    "see a variable": "WORKERS_KEY" in os.environ,
    "make a namespace": os.system("unshare --user true 2> /dev/null") == 0,
}))
"""
IN_THE_JAIL = """
import asyncio, os, sys
from pathlib import Path
from vmsweep.vm_images import jail
argv = ["python3", "-c", sys.argv[1], "/in/image", *sys.argv[3:]]
asyncio.run(jail.run(argv, files={"image": Path(sys.argv[2])}, max_file_bytes=0, stdout=sys.stdout.buffer, seconds=120))
"""


@pytest.mark.parametrize(
    "prefix", [[], AS_A_USER] if AS_A_USER else [[]], ids=lambda prefix: "user" if prefix else "as is"
)
def test_what_a_broken_into_qemu_could_do(prefix, monkeypatch):
    monkeypatch.setenv("WORKERS_KEY", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = [write("image", "x"), os.getpid(), server.getsockname()[1], write("beside", "x")]

        def tried(*command):
            with started(*prefix, sys.executable, "-c", *command, *arguments, stdout=-1) as process:
                return json.load(process.stdout)

        jailed, free = tried(IN_THE_JAIL, ATTEMPTS_SCRIPT), tried(ATTEMPTS_SCRIPT)
    assert [name for name, worked in jailed.items() if worked] == ["read its image"]
    assert all(free.values())


async def test_a_hostile_episode_changes_no_snapshot_or_image_and_leaves_nothing():
    host = shared_state.current()
    stack = await host.pin(host.reader().read(escape_probes.ESCAPED, {}, None))
    async with host.snapshot(stack) as snapshot:
        hardware = snapshot.hardware
        files = [*(snapshot.entry.path / name for name in ("disk", "state", "memory")), *hardware.task_disks]
        files += [hardware.system / "disk", hardware.agent / "disk"]

        def hashes():
            found = [hashlib.sha256(data).hexdigest() for data in map(Path.read_bytes, files)]
            return [
                *found,
                hashlib.sha256(b"".join(data_extents(f"/proc/self/fd/{snapshot.memory}", skip_zeros=True))).hexdigest(),
            ]

        before = hashes()
        async with escape_probes.escaped(host) as sandbox:
            assert (
                await output(
                    sandbox, "touch /left; setsid sleep 777 > /dev/null 2>&1 & sleep 1; ls /left; pgrep -c sleep"
                )
                == "/left\n1"
            )
            wreck = (
                "for d in /dev/sd*; do blockdev --setrw $d; dd if=/dev/urandom of=$d bs=1M count=2 oflag=direct; done"
            )
            with contextlib.suppress(SandboxUnavailableError, VmLost):  # A wrecked disk may look like a full one.
                await sandbox.exec(
                    ["sh", "-c", f"{wreck}; head -c 50M /dev/zero | tr '\\0' x > /dev/shm/fill"], timeout=60
                )
        with open(f"/proc/self/fd/{snapshot.memory}", "r+b", buffering=0) as memory:
            with pytest.raises(PermissionError):
                memory.write(b"poison")
            with pytest.raises(PermissionError):
                mmap.mmap(memory.fileno(), 4096)
        assert hashes() == before
        async with escape_probes.escaped(host) as sandbox:
            assert await output(sandbox, "ls /left 2> /dev/null; pgrep -c sleep; true") == "0"


def data_extents(path, skip_zeros=False):
    """Yield the parts of a sparse file that hold data."""
    with open(path, "rb", buffering=0) as file, contextlib.suppress(OSError):
        end = 0
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            data = os.pread(file.fileno(), end - start, start)
            yield data.translate(None, b"\0") if skip_zeros else data


# This script writes to the channel as the agent. In a fresh clone, request 1 is `resume` and request 2 runs the script.
IMPOSTOR = """
import ctypes, os, signal, subprocess, sys, time
agent = int(subprocess.check_output(["pgrep", "-f", "m agent$"]))
number = next(int(n) for n in os.listdir(f"/proc/{agent}/fd") if "vport" in os.readlink(f"/proc/{agent}/fd/{n}"))
port = ctypes.CDLL(None).syscall(438, os.pidfd_open(agent), number, 0)
os.write(port, bytes.fromhex(sys.argv[1]))
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\xff" * 64, "a frame that answers no request"),
        (b"\0\0\0\2\1\0\0\0\x11\0\0\0\x0d" + b'{"code": "0"}', "a malformed answer to exec"),
    ],
    ids=["noise", "wrong type"],
)
async def test_a_guest_that_breaks_protocol_ends_only_its_own_vm(sent, cause):
    async with (
        escape_probes.escaped(shared_state.current()) as neighbour,
        escape_probes.escaped(shared_state.current()) as sandbox,
    ):
        sandbox.session.note_agent_request()
        with pytest.raises(SandboxUnavailableError, match=f"the guest broke protocol: {cause}"):
            await sandbox.exec(["python", "-c", IMPOSTOR, sent.hex()])
        assert sandbox.session.vm.process.returncode is not None
        assert await output(neighbour, "echo unharmed") == "unharmed"


KEYED_TASK = """
import asyncio, pathlib
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, solver
from inspect_ai.util import sandbox

@solver
def hold():
    async def solve(state, generate):
        await sandbox().write_file("/reply", state.output.completion)
        await sandbox().exec(["sh", "-c", "sync; env; cat /proc/*/environ"])
        pathlib.Path("holding").touch()
        while not pathlib.Path("searched").exists():
            await asyncio.sleep(0.1)
        return state
    return solve

@task
def keyed():
    return Task([Sample("Speak.")], solver=[generate(), hold()], sandbox=("docker", "compose.yaml"))
"""


@pytest.mark.ray
def test_a_key_reaches_the_worker_and_nothing_else():
    key, control = (f"marker{secrets.token_hex(12)}".encode() for _ in range(2))
    write(".env", f"OPENAI_API_KEY={key.decode()}")
    service = "{image: vmsweep/python, network_mode: none, volumes: ['.:/task'], environment: [OPENAI_API_KEY]}"
    write("compose.yaml", f"services:\n  default: {service}")
    signals = Path.cwd().with_name(f"{Path.cwd().name}-signals")
    signals.mkdir()
    Path("task.py").write_text(KEYED_TASK.replace('Path("', f'Path("{signals}/'))
    places = {}

    def search(place, pieces):
        for piece in pieces:
            places.setdefault(place, set()).update(marker for marker in (key, control) if marker in piece)

    def guest_memory(pid):
        """Yield all of QEMU's writable memory that has ever been touched. The guest's is in many mappings."""
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory, open(f"/proc/{pid}/pagemap", "rb") as pages:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                span, permissions, *_ = line.split()
                start, end = (int(edge, 16) for edge in span.split("-"))
                for offset in range(start, end, 1 << 24) if permissions.startswith("rw") else ():
                    size = min((1 << 24) + 4096, end - offset)
                    # The top two bits of a page's entry are zero if the page is neither in memory nor swapped out.
                    if any(top >> 6 for top in os.pread(pages.fileno(), size // 512, offset // 512)[7::8]):
                        yield os.pread(memory.fileno(), size, offset)

    # The model's reply is a control. It does go into the guest and the logs, so the search must find it there.
    with openai_service(lambda _: control.decode(), key=key.decode()) as url:
        model = ["--model", "openai/some-model", "--model-base-url", url, "-M", "responses_api=false"]
        with started(BIN / "vmsweep", "run", "task.py", *model, "--out", signals / "out") as driver:
            eventually((signals / "holding").exists)
            (qemu,), (raylet,) = descendants(driver.pid, "qemu"), descendants(driver.pid, "raylet")
            search("QEMU's environment", [repr([qemu.environ(), qemu.cmdline()]).encode()])
            search("guest memory", guest_memory(qemu.pid))
            for fd in Path(f"/proc/{qemu.pid}/fd").iterdir():
                if fd.is_file() and "memfd" not in os.readlink(fd):
                    search("guest disks", data_extents(fd))
            newest = max(entries.root().glob("snapshot/*/entry.json"), key=os.path.getmtime).parent
            with zstandard.open(newest / "memory") as memory:
                search("snapshot", [memory.read(), (newest / "state").read_bytes()])
            ray_files = [path for path in Path(raylet.environ()["HOME"]).rglob("*") if path.is_file()]
            assert any(path.name == "raylet.out" for path in ray_files)
            search("Ray's logs", map(Path.read_bytes, ray_files))
            search("command lines", (" ".join(each.cmdline()).encode() for each in descendants(driver.pid)))
            (signals / "searched").touch()
            assert driver.wait(300) == 0
    out = signals / "out"
    search("sweep", [logs(out)[0].model_dump_json().encode(), *map(Path.read_bytes, out.glob("*.json*"))])
    stored = (path.read_bytes().partition(b"\n") for path in out.glob("store/*/*"))
    search("store", (summary + zstandard.decompress(sample) for summary, _, sample in stored))
    assert places == {
        **dict.fromkeys(["guest memory", "guest disks", "sweep", "store"], {control}),  # noqa: RUF024
        **{place: set() for place in ["QEMU's environment", "snapshot", "Ray's logs", "command lines"]},
    }
