"""The one command of `vmsweep shell`, whose input and output are streams: on a terminal, or on pipes."""

import contextlib
import errno
import fcntl
import os
import select
import struct
import termios
import threading
from typing import Any

from .. import containers
from ..errors import RequestRefused
from . import execute

TIOCSPTLCK, TIOCGPTPEER = 0x40045431, 0x5441
CHUNK = 1 << 16
LAST_CHUNKS = 32  # after the command has ended, since what it left running may print for ever


class _Command:
    def __init__(
        self, container: containers.Container, argv: list[str], env: dict[str, str], on_terminal: bool
    ) -> None:
        if on_terminal:
            # The container's own device, so that programs there can find their terminal's name.
            self.input = os.open(f"/proc/{container.pid}/root/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
            fcntl.ioctl(self.input, TIOCSPTLCK, struct.pack("i", 0))
            theirs = [fcntl.ioctl(self.input, TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY)] * 3
            self.outputs = {self.input: 1}
        else:
            (child_in, self.input), (out, child_out), (err, child_err) = os.pipe(), os.pipe(), os.pipe()
            theirs, self.outputs = [child_in, child_out, child_err], {out: 1, err: 2}
        self.ended, self._ending = os.pipe()
        self.code: int | None = None
        self.last_chunks = LAST_CHUNKS
        request = ("spawn", argv, None, env, execute.DEFAULT_SLACK)
        self.thread = threading.Thread(target=self._run, args=[container, request, theirs], daemon=True)

    def _run(self, container: containers.Container, request: tuple[Any, ...], theirs: list[int]) -> None:
        status, code = "stale", 0
        try:
            while status == "stale":
                status, code, _ = container.answer(None, container.ask(None, request, theirs))
        except RequestRefused as refusal:
            os.write(theirs[2], f"{refusal}\n".encode(errors="replace"))
            code = 127 if refusal.errno == errno.ENOENT else 126
        for fd in set(theirs):
            os.close(fd)
        self.code = 137 if status == "died" else code
        os.close(self._ending)


_command: _Command


def start(service: str, argv: list[str], env: dict[str, str], size: list[int] | None) -> None:
    global _command
    _command = _Command(containers.running(service), argv, env, size is not None)
    if size:
        resize(size)
    _command.thread.start()


def resize(size: list[int]) -> None:
    fcntl.ioctl(_command.input, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def write(payload: bytes = b"") -> None:
    """With no payload, end the input of a command on pipes."""
    with contextlib.suppress(OSError):
        if not payload:
            os.close(_command.input)
        while payload:
            payload = payload[os.write(_command.input, payload) :]


def read() -> tuple[dict[str, Any], bytes]:
    """The next output or, after the last, the exit status."""
    command = _command
    while True:
        ended = command.code is not None
        ready = select.select([*command.outputs, *[command.ended] * (not ended)], [], [], 0.3 if ended else None)[0]
        command.last_chunks -= ended
        for fd in command.outputs.keys() & ready if command.last_chunks > 0 else ():
            with contextlib.suppress(OSError):  # how a terminal ends
                if data := os.read(fd, CHUNK):
                    return {"stream": command.outputs[fd]}, data
            del command.outputs[fd]
        if ended and not (ready and command.outputs and command.last_chunks > 0):
            return {"code": command.code}, b""
