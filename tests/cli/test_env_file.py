"""A line of .env is read, or is refused by its number. Its value is never shown."""

import os
from pathlib import Path

import pytest

from vmsweep.cli import env_file
from vmsweep.common.errors import InputError


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('LAB_API_KEY="hunter2\u201d'.encode(), "curly quote"),
        (b"LAB_API_KEY='hunter2", "quote that is not closed"),
        (b'LAB_API_KEY="hunter2" more', "after the closing quote"),
        (b"LAB_API_KEY: hunter2", "colon"),
        (b"LAB_API_KEY:hunter2", "colon"),
        (b"export LAB_API_KEY:hunter2==", "colon"),
        (b"set LAB_API_KEY=hunter2", "NAME=value"),
        (b"sk-hunter2", "NAME=value"),
        ("LAB_API_KEY=\u201chunter2\u201d".encode("cp1252"), "not UTF-8"),
        (b"LAB_API_KEY=hunter2\0", "not UTF-8"),
    ],
)
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_line_that_cannot_be_read_is_refused_by_its_number_and_cause(line, cause, end):
    Path(".env").write_bytes(end.join([b"\xef\xbb\xbfA=1", b"", line, b'B="2"', b""]))
    with pytest.raises(InputError, match=rf"\.env, line 3: .*{cause}") as refusal:
        env_file.load()
    assert "hunter2" not in str(refusal.value)


def test_a_file_in_utf_16_is_refused_as_such():
    Path(".env").write_bytes("A=1\n".encode("utf-16"))
    with pytest.raises(InputError, match=r"line 1: .*UTF-16"):
        env_file.load()


def test_whatever_python_dotenv_reads_is_loaded():
    Path(".env").write_bytes('\ufeff# é\r\nexport A = "1\r\n2" # two\r\nBARE\r\n\r\nB.C-D=${A}:3'.encode())
    env_file.load()
    assert (os.environ["A"], os.environ["B.C-D"]) == ("1\n2", "1\n2:3")
