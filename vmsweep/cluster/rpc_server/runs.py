"""A driver on the head. Its folder has its order, what it tells the client, and the sweep as `out`."""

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


def folder(run: str) -> Path:
    if not run.isalnum():
        raise RpcRefused(f"{run!r} does not name a run.")
    return node_paths.kept("runs") / run


def begin(run: str, earlier: str | None) -> None:
    """It takes over the sweep of the earlier run, so that no two folders on a client can share one."""
    old = earlier and folder(earlier)
    folder(run).mkdir()
    if old and (old / "out").exists() and not node_paths.is_held(old):
        (old / "out").rename(folder(run) / "out")
        node_paths.prune([old], -1)
    node_paths.prune((path.parent for path in node_paths.kept("runs").glob("*/fetched")), 30 * node_paths.DAY)


def submit(
    run: str, python: str, order: bytes, keys: dict[str, str], about: object, dashboard: ray_dashboard.Dashboard | None
) -> None:
    """Returns once the driver has started: as a Ray job or, with no dashboard, as a process of its own."""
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
            _await_start(path, lambda: ray_dashboard.ending(dashboard, f"vmsweep-{run}"))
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
    deadline = time.monotonic() + START_SECONDS
    while True:
        ended = ending() or (time.monotonic() > deadline and f"it took over {START_SECONDS} s")
        if (path / "pid").exists():
            return
        if ended:
            raise RpcRefused(f"The driver did not start: {ended}\n{_log(path)}")
        time.sleep(0.2)


def poll(run: str, offset: int) -> dict[str, Any] | None:
    """None if this head has no such run. `offset` counts the bytes of notes that the caller has had."""
    path = folder(run)
    if not path.exists():
        return None
    running, notes = node_paths.is_held(path), b""
    with contextlib.suppress(FileNotFoundError), (path / "notes.jsonl").open("rb") as file:
        skipped = max(offset, file.seek(0, os.SEEK_END) - NOTE_BYTES)
        file.seek(skipped)
        if skipped > offset:
            file.readline()
        offset = file.tell()
        notes = b"".join(line for line in file if line.endswith(b"\n"))
    outcome = None if running else _read(path / "outcome.json") or {"crash": _log(path)}
    return {
        "notes": [json.loads(line) for line in notes.splitlines()],
        "offset": offset + len(notes),
        "progress": _read(path / "progress.json"),
        "outcome": outcome,
    }


@contextlib.contextmanager
def socket_path(path: Path) -> Iterator[str]:
    """Of the run in this folder, by a name that is short enough for a socket."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/shell"
    finally:
        os.close(fd)


def talk(run: str, said: object) -> Any:
    """One exchange with a run that is a shell. None until it listens, and after it has ended."""
    with contextlib.suppress(OSError), socket_path(folder(run)) as path, socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        link.sendall(wire.encode(said))
        with link.makefile("rb") as replies:
            return wire.decode(line) if (line := replies.readline()).endswith(b"\n") else None
    return None


def cancel(run: str, at_once: bool = False) -> None:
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
    """A run is on its way, for as long as this process lives."""
    node_paths.hold(node_paths.kept("runs"))


def any_expected() -> bool:
    return node_paths.is_held(node_paths.kept("runs"))


def tell(path: Path, text: str) -> None:
    with (path / "notes.jsonl").open("a") as file:
        file.write(json.dumps(text[:10_000]) + "\n")


def tell_all(text: str) -> None:
    for path in filter(node_paths.is_held, node_paths.kept("runs").iterdir()):
        tell(path, text)


def fetched(run: str) -> None:
    """The client has it all."""
    (folder(run) / "fetched").touch()


def unfetched() -> list[dict[str, Any]]:
    found = []
    for path in node_paths.kept("runs").iterdir():
        if (about := _read(path / "about.json")) and not (path / "fetched").exists():
            state = {"run": path.name, "running": node_paths.is_held(path), "progress": _read(path / "progress.json")}
            found.append(about | state)
    return found


def _read(path: Path) -> Any:
    with contextlib.suppress(FileNotFoundError):
        return json.loads(path.read_bytes())


def _log(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), (path / "log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 10_000))
        return node_paths.tail(log.read())
    return ""
