"""Give a command a local folder to read, even if the sweep runs on a cluster or is kept in a bucket."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from vmsweep.driver.folder import lock, run_pointer


def up_to_date(given: Path, note: Callable[[str], None]) -> Path:
    """Fetch all that the local folder lacks, and return the folder. `given` is a folder or an address in S3."""
    folder, bucket = run_pointer.locate(given)
    # The imports below come late, since most sweeps are local and do not need them.
    if (pointer := run_pointer.read(folder)) and pointer.pending:
        from vmsweep.cluster.transport.rpc_client import ConnectionLost
        from vmsweep.remote.follow_run import RunFollower

        try:
            with contextlib.closing(RunFollower(folder, pointer, None)) as follower:
                follower.refresh(insist=False)
        except ConnectionLost as error:
            note(f"{error} The copy in {folder} may be behind.")
    elif bucket and not (folder.is_dir() and lock.is_owned(folder)):
        from vmsweep.remote import buckets

        with lock.owning(folder):
            buckets.fetch(bucket, folder, "none", note)
    return folder


@contextlib.contextmanager
def watching(
    given: Path, note: Callable[[str], None] = lambda text: None
) -> Iterator[tuple[Path, Callable[[Path], bool]]]:
    """Yield a local folder, and a function that brings it up to date and says whether it has a driver.

    If AWS refuses the running sweep a worker, that function passes the reason to `note`, once.
    """
    folder, bucket = run_pointer.locate(given)
    # The imports below come late, so that a look at a local sweep is quick.
    if (pointer := run_pointer.read(folder)) and pointer.pending:
        from vmsweep.remote.follow_run import RunFollower

        with contextlib.closing(RunFollower(folder, pointer, None)) as follower:

            def refresh(_: Path) -> bool:
                earlier_refusal = follower.refusal
                running = follower.refresh()
                if running and follower.refusal and follower.refusal != earlier_refusal:
                    note(follower.refusal)
                return running

            yield folder, refresh
    elif bucket and not (folder.is_dir() and lock.is_owned(folder)):
        from vmsweep.remote import buckets

        with buckets.watching(bucket) as watched:
            yield watched
    else:
        yield folder, lock.is_owned
