"""Write driver.log, which has all that a run told its user, and the traceback of each error that the driver met.

A sweep that never starts leaves no folder, so lines are held back until the folder exists. If an unexpected error
comes before that, they are written to a file in the user's folder for logs.
"""

import collections
import contextlib
import os
import traceback
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import platformdirs

from vmsweep.common.text import printable
from vmsweep.records import events

FILE = "driver.log"
MAX_HELD_ENTRIES = 1000
_MAX_CAUSE_CHARACTERS = 500

_held_entries: collections.deque[str] = collections.deque(maxlen=MAX_HELD_ENTRIES)
_path: Path | None = None
_TRACEBACK_NOTE = "The traceback is in "


def note(text: str) -> None:
    """Add an entry to the log. The entry is held in memory until the log has a file."""
    # Later lines are indented, so that no text from a guest or a model can pass for an entry of its own.
    _held_entries.append(f"{events.now()} {printable(text)}".replace("\n", "\n    ") + "\n")
    if _path:
        with contextlib.suppress(OSError):  # the sweep itself notices a full disk
            _write_held_entries(_path)


def error(text: str, cause: BaseException) -> None:
    """Record an error with its traceback, and with those of the errors that `raise ... from None` hides."""
    chain = [cause]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    tracebacks = ("".join(traceback.format_exception(each, chain=False)) for each in reversed(chain))
    note(f"{text}\n" + "That led to:\n".join(tracebacks).rstrip())


@contextlib.contextmanager
def of_run(folder: Path) -> Iterator[None]:
    """Keep the log of one run in its folder, from `begin` on, and record the error that ends the run, if any.

    The caller holds the folder's lock. A folder that has a log already is written to from the start.
    """
    global _path
    _held_entries.clear()
    if (folder / FILE).exists():
        begin(folder)
    try:
        yield
    except Exception as failure:
        if _path:
            _record_failure(failure, _path)
        raise
    finally:
        _path = None


def begin(folder: Path) -> None:
    """Write the held lines, now that the folder is certain to be a sweep's."""
    global _path
    _path = folder / FILE
    with contextlib.suppress(OSError):
        _write_held_entries(_path)


def explain_unexpected(failure: Exception) -> str:
    """Return what to tell the user about an error that is not theirs. It points to a file that has the traceback."""
    if not _traceback_note(failure):
        name = f"error-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.log"
        path = platformdirs.user_log_path("vmsweep") / name
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _record_failure(failure, path)
    cause = printable(str(getattr(failure, "cause", None) or failure).strip())  # Ray wraps a worker's exception
    where = _traceback_note(failure) or "".join(traceback.format_exception(failure))
    summary = f"{type(failure).__name__}: {cause[:_MAX_CAUSE_CHARACTERS]}"
    return f"vmsweep met an error that it did not expect: {summary}\n{where}"


def _record_failure(failure: Exception, path: Path) -> None:
    """Write the traceback to `path`. Only if that succeeds does the error get a note that points there."""
    error("The run ended with an error.", failure)
    with contextlib.suppress(OSError):
        _write_held_entries(path)
        failure.add_note(f"{_TRACEBACK_NOTE}{path}.")


def _traceback_note(failure: Exception) -> str | None:
    """Return the error's note that says which file has its traceback, or None if it has no such note."""
    return next((text for text in getattr(failure, "__notes__", []) if text.startswith(_TRACEBACK_NOTE)), None)


def _write_held_entries(path: Path) -> None:
    with path.open("a", encoding="utf-8") as file:
        while _held_entries:
            file.write(_held_entries.popleft())
