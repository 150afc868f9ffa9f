"""Look at a sweep, wherever it runs."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from vmsweep.driver.folder import lock
from vmsweep.remote import run_pointer


@contextlib.contextmanager
def watching(
    given: Path, note: Callable[[str], None] = lambda text: None
) -> Iterator[tuple[Path, Callable[[Path], bool]]]:
    """Yield a local folder, and a function that brings it up to date and says whether it has a driver.

    If AWS refuses the running sweep a worker, that function passes the reason to `note`, once.
    """
    folder, bucket = run_pointer.locate(given)
    # Imported late, so that a look at a local sweep is quick.
    if (pointer := run_pointer.pointer(folder)) and pointer.pending:
        from vmsweep.remote.follow_run import Link

        with contextlib.closing(Link(folder, pointer, None)) as link:

            def refresh(_: Path) -> bool:
                told, running = link.refusal, link.refresh()
                if running and link.refusal and link.refusal != told:
                    note(link.refusal)
                return running

            yield folder, refresh
    elif bucket and not (folder.is_dir() and lock.is_owned(folder)):
        from vmsweep.remote import buckets

        with buckets.glancing(bucket) as glance:
            yield glance
    else:
        yield folder, lock.is_owned
