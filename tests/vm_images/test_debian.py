import os
import stat
from pathlib import Path

from tests.support import write
from vmsweep.vm_images import debian


async def test_a_system_is_built_where_an_ordinary_users_other_ids_can_go(tmp_path, monkeypatch):
    write("bin/mmdebstrap", '#!/bin/sh\nprintf %s "$TMPDIR"').chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tmp_path.chmod(0o700)
    await debian.bootstrap("Building", [], "", told := tmp_path / "told.tar")
    folder = Path(told.read_text())
    assert all(each.stat().st_mode & stat.S_IXOTH for each in [folder, *folder.parents])
