"""Restore an episode's final files in a fresh VM, for a scorer that is added later and for `vmsweep shell`."""

import fcntl
import json
import os
import pty
import select
import shutil
import struct
import termios
from pathlib import Path

import pytest

from tests.support.common import BIN, TASKS, logs, results, started, vmsweep, write
from vmsweep.records.sandbox.sample_record import STORE_KEY

pytestmark = [pytest.mark.ray, pytest.mark.vm]

SCORERS = TASKS.with_name("example_scorers.py")
SCRIPTS = {
    "works": "echo mine > left; rm /etc/issue; echo 'added:x:4242:4242::/:/bin/sh' >> /etc/passwd; echo ok",
    "huge": "truncate -s 2G left; echo ok",
    "breaks": "kill 1; sleep 20",
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Run a sweep with one episode for each of SCRIPTS, and return its folder."""
    out = tmp_path_factory.mktemp("finished") / "out"
    words = [word for name, script in SCRIPTS.items() for word in ("-T", f"{name}={json.dumps(script)}")]
    vmsweep("run", f"{TASKS}@scripts", "--model", "scripted/honest", *words, "--out", out)
    return out


def test_a_finished_sweep_is_scored_again_by_a_scorer_that_needs_the_sandbox(finished):
    shutil.copytree(finished, "out")
    # The task's own scorer wrote `probe` after the agent had finished, so that file must be absent.
    look = "script=cat left; ls /etc/issue* probe"
    told = vmsweep("score", "out", "--scorer", f"{SCORERS}@prints", "-S", look, status=1).stderr
    samples = {sample.id: sample for sample in logs("out")[0].samples}
    assert samples["works"].scores["prints"].answer.startswith("mine\n/etc/issue.net\nls: cannot access 'probe'")
    assert [list(samples[id].scores) for id in SCRIPTS] == [
        ["reads_sandbox", "prints"],
        ["reads_sandbox"],
        ["reads_sandbox"],
    ]
    assert [samples[id].store[STORE_KEY]["files"] for id in SCRIPTS] == ["kept", "too_large", "lost"]
    assert "huge:1): The scorer needs the sandbox, but its file changes were too large to keep" in told
    assert results("out") == results(finished)
    assert "too large to keep" in vmsweep("shell", "out", "huge", status=2).stderr


def test_one_command_has_exact_streams_its_own_status_and_no_network(finished):
    script = "cat left - ; printf '\\033]0;x\\a'; ls /sys/class/net >&2; head -c 3M /dev/zero; sleep 900 & exit 3"
    done = vmsweep("shell", finished, "works", "--", "sh", "-c", script, stdin="é" * 200_000, status=3)
    assert done.stdout == "mine\n" + "é" * 200_000 + "\x1b]0;x\a" + "\0" * (3 << 20)
    assert done.stderr.split()[-1:] == ["lo"]


def test_a_shell_has_a_terminal_with_job_control_that_cannot_reach_the_users_clipboard(finished):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    shown = bytearray()

    def say(keys, awaited):
        """Type the keys, and read the terminal until it shows the awaited bytes."""
        start = len(shown)
        os.write(ours, keys)
        while awaited not in shown[start:]:
            assert select.select([ours], [], [], 120)[0], shown
            shown.extend(os.read(ours, 1 << 16))

    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
    with started(BIN / "vmsweep", "shell", finished, "works", stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        say(b"", b"/workspace# ")
        say(b"stty size; tty; cat left\r", b"31 97\r\n/dev/pts/0\r\nmine\r\n")
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 20, 120, 0, 0))
        say(b"sh -c 'echo $((6 * 7)); exec sleep 900'\r", b"42\r\n")
        say(b"\x03", b"# ")
        say(b"stty size; printf '\\033]52;c;eA==\\a\\033[1mbold'\r", b"20 120\r\n\x1b[1mbold")
        os.write(ours, b"exit 5\r")
        assert shell.wait(300) == 5
    assert termios.tcgetattr(theirs) == before


@pytest.mark.slow
def test_volumes_mounts_and_other_services_are_restored_and_no_keep_files_keeps_nothing():
    write("shared/old", "old")
    write("single", "old")
    mounts = ["data:/var/run/my data", "./shared:/shared", "./single:/single"]
    service = {"image": "vmsweep/python", "init": True, "volumes": mounts, "tmpfs": ["/memory"]}
    compose = {"services": {"default": service, "other": {"image": "vmsweep/python"}}, "volumes": {"data": {}}}
    write("compose.yaml", json.dumps(compose))
    task = """
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample

        SET_UP = "rm /shared/old; echo $RANDOM | tee '/run/my data/a' /shared/b /single /memory/c"

        @task
        def two():
            return Task([Sample("x", files={"other:/given": "given"}, setup=SET_UP)], sandbox="docker")
    """
    write("task.py", task)
    run = ["run", "task.py", "--model", "scripted/honest", "--out"]
    vmsweep(*run, "out")
    script = "cat '/run/my data/a' /shared/* /single /memory/c | uniq -c"
    assert vmsweep("shell", "out", 1, "--", "sh", "-c", script).stdout.split()[::2] == ["4"]
    vmsweep("score", "out", "--scorer", f"{SCORERS}@prints", "-S", "script=cat /given", "-S", "service=other")
    assert logs("out")[0].samples[0].scores["prints"].answer == "given"
    halts = vmsweep("score", "out", "--scorer", f"{SCORERS}@prints", "-S", "script=kill 1; sleep 20", status=1).stderr
    assert "the sandbox failed while it was scored: its container stopped" in halts
    assert list(logs("out")[0].samples[0].scores) == ["prints"]
    assert "No such file" in vmsweep("shell", "out", 1, "--", "nothing", status=127).stderr

    vmsweep(*run, "off", "--no-keep-files")
    assert not Path("off/files").exists()
    assert "its files were not kept" in vmsweep("shell", "off", 1, status=2).stderr
