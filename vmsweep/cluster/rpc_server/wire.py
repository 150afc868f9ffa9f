"""Calls and replies, as a line of JSON each."""

import base64
import json
from typing import Any

GREETING = b"vmsweep-desk\n"
BATCH_BYTES = 2 << 20


class RpcRefused(Exception):
    """Its message is for the user."""


def encode(value: object) -> bytes:
    return json.dumps(value, default=lambda data: {"\0": base64.b64encode(data).decode()}).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=lambda fields: base64.b64decode(fields["\0"]) if "\0" in fields else fields)
