"""Connect this process's standard streams to a command in a VM, for `vmsweep shell`."""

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

STDIN, STDOUT, STDERR = 0, 1, 2
READ_BYTES = 1 << 16
LONGEST_SEQUENCE = 4096
# A terminal obeys escape sequences that set its clipboard or title, or that make it type an answer. A guest must not
# be able to send those, so only the sequences that draw are let through.
_DRAWS = re.compile(
    r"\x1b(?:\[[0-9;:]{0,64}[@A-HJ-MPSTXZ`abdefgmrsu]|\[[0-9]? q|\[4[hl]|[78=>DEM]|[()][0B]"
    r"|\[\?(?:(?:1|6|7|12|25|47|100[0-6]|104[789]|2004);?){1,8}[hl])"
)
# A control string, such as a new title, carries free text up to its terminator.
_STRING = rf"[\]P^_X][^\x07\x1b]{{0,{LONGEST_SEQUENCE}}}"
# This matches any escape sequence, and any control character that is not harmless.
_CONTROL = re.compile(
    rf"\x1b(?:\[[0-?]{{0,99}}[ -/]{{0,9}}[@-~]|{_STRING}(?:\x07|\x1b\\)|[ -/]{{0,9}}[0-~])?"
    r"|[\x00-\x06\x10-\x1f\x80-\x9f]"
)
# This matches the start of an escape sequence whose end may come with the next piece of output.
_UNFINISHED = re.compile(rf"\x1b(?:\[[0-?]{{0,99}}[ -/]{{0,9}}|{_STRING}\x1b?|[ -/]{{0,9}})\Z")
# This undoes what a program may have left set: colours, character sets, a hidden cursor, and key and mouse modes.
_RESET = "\x1b[m\x1b(B\x0f\x1b[?25h\x1b[?1l\x1b[?1000;1002;1003;1004;1006;2004l"


class EscapeFilter:
    """This filter takes a guest's output piece by piece, and removes each escape sequence that does not just draw."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # An unfinished sequence waits here for the next piece.

    def __call__(self, data: bytes) -> bytes:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - LONGEST_SEQUENCE - 3))
        self._held = ""
        if unfinished:
            self._held = unfinished[0]
            text = text[: unfinished.start()]
        return _CONTROL.sub(lambda found: found[0] if _DRAWS.fullmatch(found[0]) else "", text).encode()


def size() -> TerminalSize | None:
    """Return the terminal's rows and columns, or None unless standard input and output are both terminals."""
    if not (os.isatty(STDIN) and os.isatty(STDOUT)):
        return None
    columns, rows = os.get_terminal_size(STDOUT)
    return rows or 24, columns or 80


def relay(exchange: Callable[[ShellInput], ShellOutput]) -> int:
    """Pass input and output along until the command ends, and return its exit status.

    Output to a terminal is filtered, and output to a file or a pipe is passed on unchanged.
    """
    streams = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
    filters = {number: EscapeFilter() if os.isatty(number) else bytes for number in streams}
    reply = ShellOutput(output=[], code=None, wants_input=True)
    input_is_open = True
    with _raw_mode() if size() else contextlib.nullcontext():
        while reply.code is None:
            ready = input_is_open and reply.wants_input and bool(select.select([STDIN], [], [], 0)[0])
            data = os.read(STDIN, READ_BYTES) if ready else b""
            ended = ready and not data
            if ended:
                input_is_open = False
            reply = ShellOutput(*exchange(ShellInput(data, ended, size())))
            for number, printed in reply.output:
                streams[number].write(filters[number](printed))
                streams[number].flush()
    return reply.code


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    """Have the terminal pass on every key, Ctrl-C included, and restore the terminal afterwards."""
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        os.write(STDOUT, _RESET.encode())
        termios.tcsetattr(STDIN, termios.TCSAFLUSH, before)
