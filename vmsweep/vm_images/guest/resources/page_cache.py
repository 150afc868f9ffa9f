"""Free the files that a guest has cached, once it has been idle for a while.

The host gets back only the pages that are free, and Linux would keep its cache until it had used all its memory.
"""

import contextlib
import os
import threading
import time
from pathlib import Path

from . import limits

IDLE_SECONDS = 10
KEPT_BYTES = 256 << 20  # The containers may keep this much more in the cache than the snapshot has.

_request_ended = threading.Event()
_in_snapshot = 0


def note_request() -> None:
    """Note that a command has ended, or that files were written."""
    _request_ended.set()


def note_snapshot() -> None:
    """Remember how much is cached now. Every clone shares those pages, so freeing them would gain nothing."""
    global _in_snapshot
    _in_snapshot = _cached_bytes()


def trim_when_idle() -> None:
    """Wait for each pause between requests, and free the excess then. An idle guest is never woken for this."""
    while _request_ended.wait():
        while _request_ended.is_set():
            _request_ended.clear()
            time.sleep(IDLE_SECONDS)
        if (excess := _cached_bytes() - _in_snapshot - KEPT_BYTES) > 0:
            os.sync()
            with contextlib.suppress(BlockingIOError):  # Some of the pages are in use.
                Path(limits.CONTAINERS, "memory.reclaim").write_text(str(excess))


def _cached_bytes() -> int:
    return limits.count("memory.stat", b"inactive_file") + limits.count("memory.stat", b"active_file")
