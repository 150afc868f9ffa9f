"""The channel's wire format, shared by the host and the guest.

A message is a JSON object and a binary payload. It travels as frames that carry the id of its request,
so that a large message never holds up a small one.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any

FRAME = struct.Struct(">I?I")
"""A frame's header holds the request's id, whether this is the message's last frame, and how many bytes follow."""
MAX_FRAME = 256 * 1024
HELLO = 0
"""This is the id of the only message that the guest agent sends unasked, which says that it has started."""
_LENGTH = struct.Struct(">I")


def encode(request: int, fields: dict[str, Any], payload: bytes = b"") -> Iterator[bytes]:
    """Yield the frames of one message."""
    head = json.dumps(fields).encode()
    message = memoryview(b"".join([_LENGTH.pack(len(head)), head, payload]))
    for start in range(0, len(message), MAX_FRAME):
        part = message[start : start + MAX_FRAME]
        yield FRAME.pack(request, start + MAX_FRAME >= len(message), len(part)) + part


def split(message: bytes | bytearray) -> tuple[bytes, bytes]:
    """Split a whole message into its JSON text and its payload."""
    if len(message) < _LENGTH.size:
        raise ValueError("a message with no header")
    end = _LENGTH.size + _LENGTH.unpack_from(message)[0]
    if end > len(message):
        raise ValueError("a message shorter than its header says")
    view = memoryview(message)
    return bytes(view[_LENGTH.size : end]), bytes(view[end:])
