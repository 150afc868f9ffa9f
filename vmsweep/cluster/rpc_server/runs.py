"""Start, follow and cancel the runs on a head. A run is one driver process, which works on one sweep.

A run's folder holds the driver's order, its notes and progress for the client, and the sweep's folder as `out`. The
driver holds the run's folder for as long as it lives.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import blobs, node_paths, ray_dashboard, wire
from .wire import RpcRefused

START_SECONDS = 300
NOTE_BYTES = 1 << 20
"""One poll returns at most this much of the latest notes."""


def folder(run: str) -> Path:
    if not run.isalnum():
        raise RpcRefused(f"{run!r} does not name a run.")
    return node_paths.kept("runs") / run


def begin(run: str, earlier: str | None) -> None:
    """Create a run's folder, and move the sweep of the earlier run into it.

    The sweep is moved and not shared, so that two folders on a client can never refer to the same one.
    """
    old = folder(earlier) if earlier else None
    folder(run).mkdir()
    if old and (old / "out").exists() and not node_paths.is_held(old):
        (old / "out").rename(folder(run) / "out")
        node_paths.prune([old], unused_seconds=-1)
    node_paths.prune((path.parent for path in node_paths.kept("runs").glob("*/fetched")), node_paths.KEEP_SECONDS)


def submit(
    run: str, python: str, order: bytes, keys: dict[str, str], about: object, dashboard: ray_dashboard.Dashboard | None
) -> None:
    """Start a run's driver, and return once it has started. It is a Ray job or, with no dashboard, a plain process.

    The keys are on disk only until the driver has started. `unfetched` returns `about` with the run.
    """
    path = folder(run)
    command = [python, "-P", "-m", "vmsweep.remote.head_main", str(path), str(blobs.folder())]
    held = node_paths.hold(path)
    try:
        (path / "order").write_bytes(order)
        (path / "about.json").write_text(json.dumps(about))
        (path / "keys.json").touch(0o600)
        (path / "keys.json").write_text(json.dumps(keys))
        if dashboard:
            line = f"exec {shlex.join(command)} > {shlex.quote(str(path / 'log'))} 2>&1"
            ray_dashboard.submit(dashboard, f"vmsweep-{run}", line)
            _await_start(path, lambda: ray_dashboard.job_ending(dashboard, f"vmsweep-{run}"))
        else:
            with (path / "log").open("wb") as log:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
                )
            _await_start(path, lambda: None if process.poll() is None else f"status {process.returncode}")
    finally:
        (path / "keys.json").unlink(missing_ok=True)
        os.close(held)


def _await_start(path: Path, ending: Callable[[], str | None]) -> None:
    """Wait until the driver has written its process id. `ending` says why the driver has ended, if it has."""
    deadline = time.monotonic() + START_SECONDS
    while True:
        ended = ending()
        if not ended and time.monotonic() > deadline:
            ended = f"it took over {START_SECONDS} s"
        if (path / "pid").exists():
            return
        if ended:
            raise RpcRefused(f"The driver did not start: {ended}\n{_log(path)}")
        time.sleep(0.2)


def poll(run: str, offset: int) -> dict[str, Any] | None:
    """Return a run's new notes, its progress and, once it has ended, its outcome. Return None for an unknown run.

    `offset` counts the bytes of notes that the caller already has. The result has the offset for the next call.
    """
    path = folder(run)
    if not path.exists():
        return None
    running = node_paths.is_held(path)  # This is checked first, so that no note of an ended run is missed.
    notes, next_offset = _read_notes(path, offset)
    outcome = None
    if not running:
        outcome = _read(path / "outcome.json") or {"crash": _log(path)}
    return {"notes": notes, "offset": next_offset, "progress": _read(path / "progress.json"), "outcome": outcome}


def _read_notes(path: Path, offset: int) -> tuple[list[str], int]:
    """Return the complete notes that follow an offset, and the offset at which they end."""
    data = b""
    with contextlib.suppress(FileNotFoundError), (path / "notes.jsonl").open("rb") as file:
        start = max(offset, file.seek(0, os.SEEK_END) - NOTE_BYTES)
        file.seek(start)
        if start > offset:
            file.readline()  # Skipping ahead may have landed in the middle of a note.
        offset = file.tell()
        data = b"".join(line for line in file if line.endswith(b"\n"))
    return [json.loads(line) for line in data.splitlines()], offset + len(data)


@contextlib.contextmanager
def socket_path(path: Path) -> Iterator[str]:
    """Yield a path to the socket in a run's folder. The real path may be too long for a socket's address."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/shell"
    finally:
        os.close(fd)


def talk(run: str, message: object) -> Any:
    """Send a message to a run of `vmsweep shell`, and return its reply. Return None while the run is not listening."""
    with contextlib.suppress(OSError), socket_path(folder(run)) as path, socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        link.sendall(wire.encode(message))
        with link.makefile("rb") as replies:
            line = replies.readline()
            return wire.decode(line) if line.endswith(b"\n") else None
    return None


def cancel(run: str, at_once: bool = False) -> None:
    """Ask a run's driver to stop or, with `at_once`, kill it."""
    path = folder(run)
    while node_paths.is_held(path):
        if pid := _read(path / "pid"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if at_once else signal.SIGTERM)
            return
        time.sleep(0.2)


def any_running() -> bool:
    return any(map(node_paths.is_held, node_paths.kept("runs").iterdir()))


def expect() -> None:
    """Mark the head as about to get a run, for as long as this process lives, so that it does not shut down as idle."""
    node_paths.hold(node_paths.kept("runs"))


def any_expected() -> bool:
    return node_paths.is_held(node_paths.kept("runs"))


def tell(path: Path, text: str) -> None:
    """Add a note for the user to the run in this folder."""
    with (path / "notes.jsonl").open("a") as file:
        file.write(json.dumps(text[:10_000]) + "\n")


def tell_all(text: str) -> None:
    """Add a note for the user to every run that is running."""
    for path in filter(node_paths.is_held, node_paths.kept("runs").iterdir()):
        tell(path, text)


def fetched(run: str) -> None:
    """Record that the client has copied all of a run's results."""
    (folder(run) / "fetched").touch()


def unfetched() -> list[dict[str, Any]]:
    """Describe each run that the client has not yet copied in full."""
    found = []
    for path in node_paths.kept("runs").iterdir():
        if (about := _read(path / "about.json")) and not (path / "fetched").exists():
            state = {"run": path.name, "running": node_paths.is_held(path), "progress": _read(path / "progress.json")}
            found.append(about | state)
    return found


def _read(path: Path) -> Any:
    """Return the value in a JSON file, or None if there is no such file."""
    with contextlib.suppress(FileNotFoundError):
        return json.loads(path.read_bytes())


def _log(path: Path) -> str:
    """Return the last lines of the driver's log."""
    with contextlib.suppress(FileNotFoundError), (path / "log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 10_000))
        return node_paths.tail(log.read())
    return ""
