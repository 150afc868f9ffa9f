"""A container's file changes can be taken from one VM and made in another."""

import gzip
import os
import shutil
import signal

import pytest

from tests.support.common import output, sandboxes, write
from tests.support.made_images import layer, member
from vmsweep.vm_images.guest.changes import layer_changes
from vmsweep.workers.sandbox import provider
from vmsweep.workers.vm.errors import VmLost

pytestmark = pytest.mark.vm

SET_UP = (
    "mkdir -p /made/deep /gone; echo a | tee /made/kept /made/deep/edited /made/dropped /gone/x; "
    "rm -r /etc/apt/apt.conf.d; mkdir /etc/apt/apt.conf.d; echo a > /etc/apt/apt.conf.d/ours"
)
CHANGE = """
echo b >> /made/deep/edited; rm /made/dropped; rm -r /gone; echo now a file > /gone; echo b >> /etc/issue
rm /etc/issue.net; rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/only; mv /etc/pam.d /etc/moved
cd /made; echo new > 'é
 new'; ln kept hard; ln -s /etc/issue soft; mkfifo pipe; chown 7:8 kept; chmod 4751 kept; touch /etc/apt/apt.conf.d/more
"""
LIST = """
set -- /made /gone /etc/issue* /etc/skel /etc/moved /etc/pam* /etc/apt/apt.conf.d
find "$@" -type d -printf '%p %m\\n' -o -printf '%p %y %m %U %G %n %l\\n' | sort
find "$@" -type f -exec cat {} + | sort | md5sum
"""


async def test_every_kind_of_change_carries_over_and_what_is_excluded_does_not():
    async with sandboxes() as boxes:
        box = boxes["default"]
        await output(box, SET_UP)
        await box.mark()
        await output(box, f"set -e; {CHANGE}mkdir -p /tmp/__pycache__ /tmp/secret; touch /tmp/secret/x /tmp/plain")
        changes = await box.changes(["/tmp/secret"])
        async with box.fresh_copy() as other:
            await output(other, f"test ! -e /made; {SET_UP}")
            await other.apply(changes)
            assert await output(other, LIST) == await output(box, LIST)
            assert await output(other, "ls /tmp") == "plain"


def test_a_scan_passes_over_what_a_running_service_removes_meanwhile(tmp_path, monkeypatch):
    for name in ("stays/a", "goes/b"):
        write(name, "")
    real = layer_changes._entry

    def racing(path):
        found = real(path)
        if path.endswith("/goes"):
            shutil.rmtree(path)
        return found

    write("stays/brief", "")
    monkeypatch.setattr(layer_changes, "_entry", lambda path: racing(path.replace("brief", "gone already")))
    assert sorted(layer_changes.scan(str(tmp_path))) == ["/goes", "/stays", "/stays/a"]


async def test_changes_past_a_limit_are_refused(monkeypatch):
    monkeypatch.setattr(provider, "MAX_CHANGES_BYTES", 100_000)
    async with sandboxes() as boxes:
        box = boxes["default"]
        for script, fits in [("truncate -s 2G f", False), ("head -c 200k /dev/urandom > f", False), ("echo > f", True)]:
            await output(box, script)
            assert (await box.changes([]) is not None) is fits


async def test_an_archives_links_do_not_lead_out_of_the_container():
    hostile = gzip.compress(layer(member("out", symlink="/../../.."), member("out/planted", b"x")))
    async with sandboxes() as boxes:
        await boxes["default"].apply(hostile)
        assert await boxes["default"].read_file("/planted") == "x"
        with pytest.raises(OSError, match="the submission"):
            await boxes["default"].apply(b"not an archive")


async def test_losing_the_second_vm_is_our_failure():
    async with sandboxes() as boxes, boxes["default"].fresh_copy() as other:
        os.killpg(other.session.vm.process.pid, signal.SIGKILL)
        with pytest.raises(VmLost):
            await other.exec(["true"])
        assert boxes["default"].session.record.lost
