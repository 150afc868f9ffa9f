"""The filter that keeps a guest's escape sequences from controlling the user's terminal."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmsweep.cli.terminal_relay import EscapeFilter

DRAWING = "\x1b[1;31mé\x1b[0m\r\n\t\x08\x1b[2J\x1b[3;4H\x1b[?1049h\x1b[?2004l\x1b(B\x1b7"
FORBIDDEN = [
    *["\x1b]52;c;cm0gLXJmIH4=\x07", "\x1b]0;title\x1b\\", "\x1bP$qm\x1b\\", "\x1b_Gq=1\x1b\\"],
    *["\x1b[21t", "\x1b[6n", "\x1b[c", "\x1b[>q", "\x1b[?4m", "\x1b[5i", "\x1bZ", "\x05", "\x9b", "\x1b[?2048h"],
]


def filtered(*pieces):
    return b"".join(map(EscapeFilter(), pieces))


@pytest.mark.parametrize("forbidden", FORBIDDEN)
def test_only_what_draws_reaches_a_terminal_however_it_is_split(forbidden):
    data = (DRAWING + forbidden + "end").encode()
    assert {filtered(data[:cut], data[cut:]) for cut in range(len(data))} == {f"{DRAWING}end".encode()}


@given(st.lists(st.sampled_from([b"\x1b", b"]", b"[", b"52;c;", b"6n", b"\x07", b"\x05", b"\x1b[c", b"\xc2", b"\x9d"])))
def test_taking_one_sequence_out_never_makes_another(pieces):
    shown = filtered(*pieces, b".")
    assert [each for each in (b"\x1b]", b"\x1b[6n", b"\x1b[c", b"\xc2\x9d", b"\x05") if each in shown] == []


def test_a_sequence_that_never_ends_holds_nothing_back_for_long():
    assert filtered(b"\x1b]", *[b"x" * 1000] * 10).count(b"x") == 10_000
