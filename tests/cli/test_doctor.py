"""`vmsweep doctor`, and what the commands that need a VM do on a Mac. test_containment.py has doctor's probes."""

import json
import os
import platform
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.common import vmsweep, write
from vmsweep.cli.main import vmsweep as command_line
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import run_pointer, stored_stacks
from vmsweep.driver.results.stored_sweep import StoredSweep
from vmsweep.launch import local_folder
from vmsweep.remote import remote_shell
from vmsweep.vm_images import jail, progress
from vmsweep.workers.doctor import checks, timing


@pytest.fixture
def on_a_mac(monkeypatch):
    """Pretend that this machine is a Mac, and return a function that runs a vmsweep command."""
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(progress, "_sink", progress._sink)  # The command replaces it.
    return lambda *arguments: CliRunner().invoke(command_line, arguments)


def test_on_a_mac_doctor_passes_and_the_commands_that_need_a_vm_name_the_way_to_one(on_a_mac):
    checked = on_a_mac("doctor")
    assert checked.exit_code == 0
    assert "--cluster NAME" in checked.output
    assert "apt-get" not in checked.output
    for arguments in (["demo"], ["doctor", "--bench"], ["images", "build"]):
        error = on_a_mac(*arguments).exception
        assert isinstance(error, InputError) and "this is macOS on arm64. Make a cluster" in str(error)
    assert not Path("runs").exists()


def test_on_a_mac_the_reports_shell_command_opens_on_the_sweeps_cluster(on_a_mac, monkeypatch):
    def opened(settings, *_):
        raise InputError(f"Opened on {settings.cluster}")

    monkeypatch.setattr(local_folder, "up_to_date", lambda folder, note: folder)
    monkeypatch.setattr(StoredSweep, "__init__", lambda self, path: None)
    monkeypatch.setattr(StoredSweep, "stack_and_files", lambda self, episode: ("sandbox", b""))
    monkeypatch.setattr(stored_stacks, "for_shell", lambda *_: None)
    monkeypatch.setattr(remote_shell, "opened", opened)
    Path("out").mkdir()
    assert "give --cluster NAME" in str(on_a_mac("shell", "out", "1").exception)
    run_pointer.RunPointer(cluster="lab", identity="", run="", request="").save(Path("out"))
    assert str(on_a_mac("shell", "out", "1").exception) == "Opened on lab"


@pytest.mark.vm
def test_doctor_names_an_earlier_profile_and_a_stale_copy_of_bubblewrap(monkeypatch):
    monkeypatch.setattr(checks, "PROFILES", Path("profiles"))
    monkeypatch.setattr(jail, "OWN_BWRAP", Path(shutil.copy(shutil.which("bwrap"), "copy")))
    assert list(checks._outdated_set_up()) == []
    write("profiles/vmsweep-bwrap", "")
    write("copy", "an older build")
    assert [check.name for check in checks._outdated_set_up()] == ["AppArmor", "bubblewrap"]


def test_the_figures_are_one_block_that_can_be_pasted():
    fresh, command, in_vm, on_host = (timing.Timing(each, each / 2, each * 2, 5) for each in (0.2, 0.004, 1.5, 1.2))
    assert timing.MachineTimings({"Accelerator": "KVM"}, fresh, command, in_vm, on_host, 55.6).text().splitlines() == [
        "```",
        "Accelerator                     KVM",
        "Fresh VM, to its first result   200 ms (median of 5; 100 to 400)",
        "Command (bash -c 'echo hi')     4 ms (median of 5; 2 to 8)",
        "CPU-bound work in a VM          1,500 ms (median of 5; 750 to 3,000)",
        "The same work on the host       1,200 ms (median of 5; 600 to 2,400)",
        "VM's time over the host's       1.25",
        "Idle VM's private memory        56 MB (median of 3)",
        "```",
    ]


@pytest.mark.vm
@pytest.mark.slow
def test_bench_measures_real_vms_and_prints_nothing_private():
    printed = vmsweep("doctor", "--bench", "--json", env={"OPENAI_API_KEY": "unprinted"}).stdout
    figures = json.loads(printed)
    tries = {name: figures[name]["tries"] for name in ("fresh_vm", "command", "cpu_in_vm", "cpu_on_host")}
    assert tries == {"fresh_vm": 5, "command": 20, "cpu_in_vm": 3, "cpu_on_host": 3}
    assert all(figures[name]["median"] > 0 for name in tries) and 1 < figures["idle_private_mb"] < 2048
    assert "unprinted" not in printed and os.path.expanduser("~") not in printed
