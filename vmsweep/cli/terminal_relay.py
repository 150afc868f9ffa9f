"""Join this process's standard streams to a command in a VM."""

import codecs
import contextlib
import os
import re
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator

from vmsweep.records.terminal import ShellInput, ShellOutput, TerminalSize

CHUNK = 1 << 16
LONGEST_SEQUENCE = 4096
# A terminal obeys sequences that set its clipboard or title, or make it type an answer. So only those that draw pass.
_DRAWS = re.compile(
    r"\x1b(?:\[[0-9;:]{0,64}[@A-HJ-MPSTXZ`abdefgmrsu]|\[[0-9]? q|\[4[hl]|[78=>DEM]|[()][0B]"
    r"|\[\?(?:(?:1|6|7|12|25|47|100[0-6]|104[789]|2004);?){1,8}[hl])"
)
_STRING = rf"[\]P^_X][^\x07\x1b]{{0,{LONGEST_SEQUENCE}}}"
_CONTROL = re.compile(
    rf"\x1b(?:\[[0-?]{{0,99}}[ -/]{{0,9}}[@-~]|{_STRING}(?:\x07|\x1b\\)|[ -/]{{0,9}}[0-~])?"
    r"|[\x00-\x06\x10-\x1f\x80-\x9f]"
)
_UNFINISHED = re.compile(rf"\x1b(?:\[[0-?]{{0,99}}[ -/]{{0,9}}|{_STRING}\x1b?|[ -/]{{0,9}})\Z")
_RESET = "\x1b[m\x1b(B\x0f\x1b[?25h\x1b[?1l\x1b[?1000;1002;1003;1004;1006;2004l"


class Screened:
    """A guest's output, fit for a terminal."""

    def __init__(self) -> None:
        self._decoder, self._held = codecs.getincrementaldecoder("utf-8")("replace"), ""

    def __call__(self, data: bytes) -> bytes:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - LONGEST_SEQUENCE - 3))
        text, self._held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        return _CONTROL.sub(lambda found: found[0] if _DRAWS.fullmatch(found[0]) else "", text).encode()


def size() -> TerminalSize | None:
    """None unless a user is at both ends."""
    if not (os.isatty(0) and os.isatty(1)):
        return None
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


def relay(exchange: Callable[[ShellInput], ShellOutput]) -> int:
    """Returns the command's exit status. Output to a file or a pipe is exact."""
    streams = {1: sys.stdout.buffer, 2: sys.stderr.buffer}
    filters = {number: Screened() if os.isatty(number) else bytes for number in streams}
    shown, is_open = ShellOutput([], None, True), True
    with _raw() if size() else contextlib.nullcontext():
        while shown.code is None:
            ready = is_open and shown.wants_input and bool(select.select([0], [], [], 0)[0])
            data = os.read(0, CHUNK) if ready else b""
            if ended := ready and not data:
                is_open = False
            shown = ShellOutput(*exchange(ShellInput(data, ended, size())))
            for number, printed in shown.output:
                streams[number].write(filters[number](printed))
                streams[number].flush()
    return shown.code


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        os.write(1, _RESET.encode())
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
