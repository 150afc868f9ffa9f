"""Run a command in a container, and end it, with all that it started, when its time is up."""

import contextlib
import errno
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from .. import containers
from ..errors import RequestRefused
from ..network import local_attempts

# A command's descendants are known by their timer slack: the default 50 microseconds plus the command's
# number in nanoseconds. Unlike a session it survives `setsid` and a double fork, and unlike a cgroup of
# its own it hides no limit from the command. It is for tidiness: containment is the VM's job.
DEFAULT_SLACK = 50_000
TERM_GRACE = 1.0
LINGER = 2.0  # how long Docker, too, waits for output that a background process may still write


class _Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self.cut = False

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        self.cut |= self._size > self._limit
        while self._size - len(self._chunks[0]) >= self._limit:
            self._size -= len(self._chunks.popleft())

    def value(self) -> bytes:
        return b"".join(self._chunks)[-self._limit :]


class _Streams:
    """A command's three pipes."""

    def __init__(self, stdin: bytes, limit: int) -> None:
        (child_in, self._in), (out, child_out), (err, child_err) = os.pipe(), os.pipe(), os.pipe()
        self.theirs = [child_in, child_out, child_err]
        self.stdout, self.stderr = _Tail(limit), _Tail(limit)
        self._open = {out: self.stdout, err: self.stderr}
        self._unsent = memoryview(stdin)
        self._poll = select.poll()
        self._poll.register(out, select.POLLIN)
        self._poll.register(err, select.POLLIN)
        if stdin:
            os.set_blocking(self._in, False)
            self._poll.register(self._in, select.POLLOUT)
        else:
            os.close(self._in)

    def pump(self, deadline: float | None, helper: socket.socket | None = None) -> bool:
        """Move bytes until the helper answers or, with none, the output ends. False if time ran out."""
        if helper:
            self._poll.register(helper, select.POLLIN)
        try:
            while helper or self._open:
                left = 3600 if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    return False
                for fd, _ in self._poll.poll(1000 * min(left, 3600)):
                    if fd in self._open:
                        self._read(fd)
                    elif helper and fd == helper.fileno():
                        return True
                    else:
                        self._write()
            return True
        finally:
            if helper:
                self._poll.unregister(helper)

    def _read(self, fd: int) -> None:
        if chunk := os.read(fd, 1 << 16):
            self._open[fd].add(chunk)
        else:
            self._poll.unregister(fd)
            os.close(fd)
            del self._open[fd]

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._in, self._unsent[: 1 << 16]) :]
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._poll.unregister(self._in)
            os.close(self._in)

    def close(self) -> None:
        if self._unsent:
            self._poll.unregister(self._in)
            os.close(self._in)
        if self._open:
            # A server that was left running would die of SIGPIPE if nobody read its output.
            self._open = {fd: _Tail(1) for fd in self._open}
            threading.Thread(target=self.pump, args=[None], daemon=True).start()


def run(
    service: str,
    argv: list[str],
    limit: int,
    number: int = 1,
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    user: str | None = None,
    timeout: float | None = None,
    payload: bytes = b"",
) -> tuple[dict[str, Any], bytes]:
    while True:
        container = containers.running(service)
        streams = _Streams(payload, limit)
        try:
            request = ("spawn", argv, cwd, env or {}, DEFAULT_SLACK + number)
            try:
                helper = container.ask(user, request, streams.theirs)
            finally:
                for fd in streams.theirs:
                    os.close(fd)
            timed_out = not streams.pump(None if timeout is None else time.monotonic() + timeout, helper)
            if timed_out:
                kill(service, number)
                helper.close()
                status, code = "done", 124
            else:
                status, code = _outcome(container, user, helper, streams)
            container.command_ended_ns = time.time_ns()
            if status == "stale":
                streams.pump(None)
                continue
            streams.pump(time.monotonic() + LINGER)
        finally:
            streams.close()
        if code > 125 and not container.restarts:
            containers.running(service)  # was it the whole container that was killed?
        stdout = streams.stdout.value()
        cut = streams.stdout.cut or streams.stderr.cut
        return {
            "code": code,
            "timed_out": timed_out,
            "cut": cut,
            "stdout": len(stdout),
            "attempts": local_attempts.collect(),
        }, stdout + streams.stderr.value()


def _outcome(
    container: containers.Container, user: str | None, helper: socket.socket, streams: _Streams
) -> tuple[str, int]:
    try:
        status, code, _ = container.answer(user, helper)
    except RequestRefused as refusal:
        if refusal.kind != "os" or refusal.errno == errno.EACCES:
            streams.pump(None)
            raise
        # A command that cannot start is an ordinary failure, with a shell's exit status.
        streams.stderr.add(f"{refusal}\n".encode(errors="replace"))
        return "done", 127 if refusal.errno == errno.ENOENT else 126
    return status, 128 + signal.SIGKILL if status == "died" else code


def kill(service: str, number: int) -> None:
    """End a command and its descendants: TERM first, then KILL until none is left."""
    cgroup = containers.running(service).cgroup
    start = time.monotonic()
    _signal_tagged(cgroup, number, signal.SIGTERM)
    while _signal_tagged(cgroup, number, signal.SIGKILL if time.monotonic() > start + TERM_GRACE else 0):
        if time.monotonic() > start + 10 * TERM_GRACE:
            return  # stuck in the kernel, or forking faster than this loop
        time.sleep(0.05)


def _signal_tagged(cgroup: str, number: int, signum: int) -> bool:
    found = False
    for pid in map(int, Path(cgroup, "cgroup.procs").read_text().split()):
        if number_of(pid) == number:
            with contextlib.suppress(OSError):
                os.kill(pid, signum)
                found = True
    return found


def number_of(pid: int) -> int | None:
    """The command that a process or thread descends from, if any."""
    try:
        with open(f"/proc/{pid}/timerslack_ns", "rb", buffering=0) as slack:
            return max(0, int(slack.read(32)) - DEFAULT_SLACK) or None
    except OSError:
        return None
