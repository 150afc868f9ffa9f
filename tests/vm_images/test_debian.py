"""Test how mmdebstrap is called and how its log is reported, with a script in its place."""

import os
import stat
from pathlib import Path

import pytest

from tests.support.common import write
from vmsweep.vm_images import debian, progress

pytestmark = pytest.mark.vm  # These tests need the packages that `make system` installs.


async def test_a_system_is_built_in_a_folder_that_subordinate_ids_can_enter(tmp_path, monkeypatch):
    write("bin/mmdebstrap", '#!/bin/sh\nprintf %s "$TMPDIR"').chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tmp_path.chmod(0o700)
    output = tmp_path / "output.tar"
    await debian.bootstrap("Building", [], "", output)
    folder = Path(output.read_text())
    assert all(each.stat().st_mode & stat.S_IXOTH for each in [folder, *folder.parents])


LOG = """\
I: chroot architecture amd64 is equal to the host's architecture
I: running apt-get update...
Get:1 http://mirror.example/debian trixie InRelease [140 kB]
I: downloading packages with apt...
Get:1 http://mirror.example/debian trixie/main amd64 dash amd64 0.5.12-12 [98.5 kB]
I: extracting archives...
I: installing essential packages...
Setting up dash (0.5.12-12) ...
I: installing remaining packages inside the chroot...
I: cleaning package lists and apt cache...
I: creating tarball...
"""


async def test_a_build_shows_three_steps_and_a_slow_step_shows_its_counts(tmp_path, monkeypatch):
    write("bin/mmdebstrap", f"#!/bin/sh\ncat {write('log', LOG)} >&2").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    lines = []
    monkeypatch.setattr(progress, "_sink", lines.append)
    await debian.bootstrap("Building", [], "", tmp_path / "root.tar")
    assert lines == [
        "Building, step 1 of 3: downloading Debian (only on first use)",
        "Building, step 2 of 3: installing its base",
        "Building, step 3 of 3: installing packages",
    ]
    monkeypatch.setattr(debian, "QUIET_SECONDS", 0)
    await debian.bootstrap("Building", [], "", tmp_path / "root.tar")
    assert lines[-1] == "Building, step 3 of 3: installing packages (so far 2 downloaded, 1 installed)"


async def test_debians_keys_and_no_others_are_given_since_a_host_without_gpg_cannot_find_them(tmp_path, monkeypatch):
    write("bin/mmdebstrap", '#!/bin/sh\nfor word; do case $word in --keyring=*) cat "${word#*=}"/*; esac; done').chmod(
        0o755
    )
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    output = tmp_path / "output.tar"
    await debian.bootstrap("Building", [], "", output)
    assert output.read_bytes() == Path("/usr/share/keyrings/debian-archive-keyring.gpg").read_bytes()
