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
from ..resources import limits

# Each command is tagged through its timer slack, which its descendants inherit. The slack is the default of 50
# microseconds plus the command's number in nanoseconds. Unlike a session, this tag survives `setsid` and a double fork.
# Unlike a separate cgroup, it hides no limit from the command. The tag is for clean-up, not for containment.
DEFAULT_SLACK = 50_000
TERM_GRACE_SECONDS = 1.0
LINGER_SECONDS = 2.0  # Docker also waits this long for output that a background process may still write.
MAX_POLL_SECONDS = 3600

# These are the exit statuses that a shell, or the program `timeout`, gives.
EXIT_TIMED_OUT = 124
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
EXIT_KILLED = 128 + signal.SIGKILL


class _OutputTail:
    """This keeps the last `limit` bytes of a stream. `cut` tells whether earlier bytes were dropped."""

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
    """This owns our ends of the pipes of a command's standard input, output and error."""

    def __init__(self, pipes: list[int], stdin: bytes, limit: int) -> None:
        self._stdin, out, err = pipes
        self.stdout = _OutputTail(limit)
        self.stderr = _OutputTail(limit)
        self._open = {out: self.stdout, err: self.stderr}
        self._unsent = memoryview(stdin)
        self._poll = select.poll()
        self._poll.register(out, select.POLLIN)
        self._poll.register(err, select.POLLIN)
        if stdin:
            os.set_blocking(self._stdin, False)
            self._poll.register(self._stdin, select.POLLOUT)
        else:
            os.close(self._stdin)

    def pump(self, deadline: float | None, helper: socket.socket | None = None) -> bool:
        """Feed the command's input and collect its output. Return False if the deadline passes first.

        This goes on until `helper` answers or, if no helper is given, until the output ends.
        """
        if helper:
            self._poll.register(helper, select.POLLIN)
        try:
            while helper or self._open:
                left = MAX_POLL_SECONDS if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    return False
                for fd, _ in self._poll.poll(1000 * min(left, MAX_POLL_SECONDS)):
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
            self._unsent = self._unsent[os.write(self._stdin, self._unsent[: 1 << 16]) :]
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._poll.unregister(self._stdin)
            os.close(self._stdin)

    def close(self) -> None:
        if self._unsent:
            self._poll.unregister(self._stdin)
            os.close(self._stdin)
        if self._open:
            # A server that was left running would die of SIGPIPE if nobody read its output.
            self._open = {fd: _OutputTail(1) for fd in self._open}
            threading.Thread(target=self.pump, args=[None], daemon=True).start()


class StartedCommand:
    """This is a command that a helper has been asked to start, and that has had no input yet."""

    def __init__(
        self, service: str, argv: list[str], cwd: str | None, env: dict[str, str], user: str | None, number: int
    ) -> None:
        self.service = service
        self.user = user
        self.number = number
        self.container = containers.running(service)
        (child_in, stdin), (out, child_out), (err, child_err) = os.pipe(), os.pipe(), os.pipe()
        self.pipes = [stdin, out, err]
        child_fds = [child_in, child_out, child_err]
        try:
            self.helper = self.container.ask(user, ("spawn", argv, cwd, env, DEFAULT_SLACK + number), child_fds)
        except BaseException:
            self.close_pipes()
            raise
        finally:
            for fd in child_fds:
                os.close(fd)

    def close_pipes(self) -> None:
        for fd in self.pipes:
            os.close(fd)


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
    """Run a command with `payload` as its input, and return its result and the last `limit` bytes of each output.

    The reply's payload is standard output followed by standard error, and its `stdout` field is the length of the
    former. `number` identifies the command for `kill`.
    """
    while True:
        if result := finish(StartedCommand(service, argv, cwd, env or {}, user, number), payload, limit, timeout):
            return result


def finish(
    command: StartedCommand, stdin: bytes, limit: int, timeout: float | None
) -> tuple[dict[str, Any], bytes] | None:
    """Give a command its input, and return what `run` does. Return None if its helper was stale and did not run it."""
    container, helper = command.container, command.helper
    streams = _Streams(command.pipes, stdin, limit)
    try:
        timed_out = not streams.pump(None if timeout is None else time.monotonic() + timeout, helper)
        if timed_out:
            kill(command.service, command.number)
            helper.close()
            status, code = "done", EXIT_TIMED_OUT
        else:
            status, code = _await_result(container, command.user, helper, streams)
        container.command_ended_ns = time.time_ns()
        if status == "stale":
            streams.pump(None)
            return None
        streams.pump(time.monotonic() + LINGER_SECONDS)
    finally:
        streams.close()
    if code >= EXIT_CANNOT_RUN and not container.restarts:
        containers.running(command.service)  # This raises if the whole container was killed.
    stdout = streams.stdout.value()
    return {
        "code": code,
        "timed_out": timed_out,
        "cut": streams.stdout.cut or streams.stderr.cut,
        "stdout": len(stdout),
        "exhausted": limits.exhausted(),
        "attempts": local_attempts.collect(),
    }, stdout + streams.stderr.value()


def _await_result(
    container: containers.Container, user: str | None, helper: socket.socket, streams: _Streams
) -> tuple[str, int]:
    """Return the status of the helper's answer and the command's exit status."""
    try:
        status, code, _ = container.answer(user, helper)
    except RequestRefused as refusal:
        if refusal.kind != "os" or refusal.errno == errno.EACCES:
            streams.pump(None)
            raise
        # A command that cannot start is an ordinary failure, with a shell's exit status.
        streams.stderr.add(f"{refusal}\n".encode(errors="replace"))
        return "done", EXIT_NOT_FOUND if refusal.errno == errno.ENOENT else EXIT_CANNOT_RUN
    return status, EXIT_KILLED if status == "died" else code


def kill(service: str, number: int) -> None:
    """End a command and its descendants: TERM first, then KILL until none is left."""
    cgroup = containers.running(service).cgroup
    start = time.monotonic()
    _signal_tagged(cgroup, number, signal.SIGTERM)
    while _signal_tagged(cgroup, number, signal.SIGKILL if time.monotonic() > start + TERM_GRACE_SECONDS else 0):
        if time.monotonic() > start + 10 * TERM_GRACE_SECONDS:
            return  # What is left is stuck in the kernel, or forks faster than this loop kills.
        time.sleep(0.05)


def _signal_tagged(cgroup: str, number: int, signum: int) -> bool:
    """Send a signal to every process of one command, and tell whether there were any. Signal 0 only checks."""
    found = False
    for pid in processes(cgroup, number):
        with contextlib.suppress(OSError):
            os.kill(pid, signum)
            found = True
    return found


def processes(cgroup: str, number: int) -> list[int]:
    """List the processes in a container's cgroup that descend from one command."""
    pids = map(int, Path(cgroup, "cgroup.procs").read_text().split())
    return [pid for pid in pids if command_number(pid) == number]


def command_number(pid: int) -> int | None:
    """Return the number of the command that a process or thread descends from, or None if there is none."""
    try:
        with open(f"/proc/{pid}/timerslack_ns", "rb", buffering=0) as slack:
            return max(0, int(slack.read(32)) - DEFAULT_SLACK) or None
    except OSError:
        return None
