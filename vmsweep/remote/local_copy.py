"""Bring a sweep's local folder up to date, for a command that reads all of it."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from vmsweep.driver.folder import lock
from vmsweep.remote import run_pointer


def up_to_date(given: Path, note: Callable[[str], None]) -> Path:
    folder, bucket = run_pointer.locate(given)
    # Imported late, since most sweeps are local.
    if (pointer := run_pointer.pointer(folder)) and pointer.pending:
        from vmsweep.cluster.transport.rpc_client import ConnectionLost
        from vmsweep.remote.follow_run import Link

        try:
            with contextlib.closing(Link(folder, pointer, None)) as link:
                link.refresh(insist=False)
        except ConnectionLost as error:
            note(f"{error} The copy in {folder} may be behind.")
    elif bucket and not (folder.is_dir() and lock.is_owned(folder)):
        from vmsweep.remote import buckets

        with lock.owning(folder):
            buckets.fetch(bucket, folder, "none", note)
    return folder
