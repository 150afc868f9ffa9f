"""The RPC client, which sends the RPC server's source to a machine and then calls its functions."""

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

# This Python code reads the server's source from its standard input and runs it.
# It is one line with no single quote, so that any login shell passes it on unchanged.
LOADER = (
    "import base64, sys, tempfile; file = tempfile.NamedTemporaryFile(); "
    "file.write(base64.b64decode(sys.stdin.buffer.readline())); file.flush(); sys.path.insert(0, file.name); "
    "from rpc_server.server import serve; serve()"
)
MAX_REPLY_BYTES = 1 << 30


class ConnectionLost(Unavailable):
    """The connection broke, or could not be made."""


class RpcClient:
    """Calls the functions of one RPC server. Messages call the server's machine `name`."""

    def __init__(self, name: str, exchange: Callable[[bytes], bytes]) -> None:
        self.name = name
        self._exchange = exchange

    def call(self, function: str, *arguments: object) -> Any:
        """Call a function such as "runs.poll" on the server. An error there is raised here as `InputError`."""
        reply = wire.decode(self._exchange(wire.encode([function, arguments])))
        if "refusal" in reply:
            raise InputError(f"On {self.name}: {reply['refusal']}")
        return reply["value"]


@functools.cache
def program() -> bytes:
    """Return the source of the RPC server as a zip archive, which Python can import from."""
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path(wire.__file__).parent.glob("*.py")):
            archive.writestr(zipfile.ZipInfo(f"rpc_server/{path.name}"), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return result.getvalue()


def over_streams(name: str, send: Callable[[bytes], object], receive: Callable[[], bytes]) -> RpcClient:
    """Start an RPC server in a Python process that is running `LOADER`, and return a client for it.

    `send` writes to that process's standard input, and `receive` returns one line of its standard output.
    """

    def read_line() -> bytes:
        received = receive()
        if not received.endswith(b"\n"):
            raise ConnectionLost(f"The connection to {name} was lost.")
        return received

    def exchange(call: bytes) -> bytes:
        try:
            send(call)
            return read_line()
        except (OSError, EOFError) as error:
            raise ConnectionLost(f"The connection to {name} was lost: {error}.") from None

    line = exchange(base64.b64encode(program()) + b"\n")
    while line != wire.GREETING:  # A login script may have printed something first.
        line = read_line()
    return RpcClient(name, exchange)


@contextlib.contextmanager
def start_local_server() -> Iterator[RpcClient]:
    """Start an RPC server as a child process on this machine, and yield a client for it."""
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
