"""The calling end of a desk."""

import base64
import contextlib
import functools
import io
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from vmsweep.cluster.rpc_server import wire
from vmsweep.common.errors import InputError, Unavailable

# One line with no single quote, so that any login shell passes it on.
LOADER = (
    "import base64, sys, tempfile; file = tempfile.NamedTemporaryFile(); "
    "file.write(base64.b64decode(sys.stdin.buffer.readline())); file.flush(); sys.path.insert(0, file.name); "
    "from rpc_server.server import serve; serve()"
)
MAX_REPLY_BYTES = 1 << 30


class ConnectionLost(Unavailable):
    """The connection broke, or could not be made."""


class RpcClient:
    def __init__(self, name: str, exchange: Callable[[bytes], bytes]) -> None:
        self.name = name
        self._exchange = exchange

    def call(self, function: str, *arguments: object) -> Any:
        reply = wire.decode(self._exchange(wire.encode([function, arguments])))
        if "refusal" in reply:
            raise InputError(f"On {self.name}: {reply['refusal']}")
        return reply["value"]


@functools.cache
def program() -> bytes:
    with zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path(wire.__file__).parent.glob("*.py")):
            archive.writestr(zipfile.ZipInfo(f"rpc_server/{path.name}"), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return result.getvalue()


def over_streams(name: str, send: Callable[[bytes], object], receive: Callable[[], bytes]) -> RpcClient:
    """To a Python that runs `LOADER`. `receive` gives a line."""

    def line() -> bytes:
        if not (received := receive()).endswith(b"\n"):
            raise ConnectionLost(f"The connection to {name} was lost.")
        return received

    def exchange(call: bytes) -> bytes:
        try:
            send(call)
            return line()
        except (OSError, EOFError) as error:
            raise ConnectionLost(f"The connection to {name} was lost: {error}.") from None

    said = exchange(base64.b64encode(program()) + b"\n")
    while said != wire.GREETING:
        said = line()
    return RpcClient(name, exchange)


@contextlib.contextmanager
def here() -> Iterator[RpcClient]:
    command = [sys.executable, "-I", "-c", LOADER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin and process.stdout
        try:
            yield over_streams("this machine", functools.partial(_send, process.stdin), process.stdout.readline)
        finally:
            process.kill()


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(data)
    pipe.flush()
