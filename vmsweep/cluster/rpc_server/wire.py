"""The wire format of the RPC server. Each call and each reply is one line of JSON.

JSON has no bytes, so they travel as an object that maps a NUL character to their base64 form.
"""

import base64
import json
from typing import Any

GREETING = b"vmsweep-rpc\n"
"""The server prints this line when it is ready for calls."""
BATCH_BYTES = 2 << 20
"""One call or reply carries about this much of a file's data."""


class RpcRefused(Exception):
    """An expected failure on the server. Its message is shown to the user, without a traceback."""


def encode(value: object) -> bytes:
    return json.dumps(value, default=lambda data: {"\0": base64.b64encode(data).decode()}).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=lambda fields: base64.b64decode(fields["\0"]) if "\0" in fields else fields)
