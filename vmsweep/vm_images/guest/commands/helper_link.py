"""Send and receive the messages between the guest agent and its helpers, with file descriptors attached."""

import marshal
import socket
from collections.abc import Sequence
from typing import Any

_LENGTH_BYTES = 4
_FIRST_PART_BYTES = 4096  # This much of a message goes in the call that carries the descriptors.
_MAX_FDS = 3


def send(link: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(message)
    socket.send_fds(link, [len(data).to_bytes(_LENGTH_BYTES) + data[:_FIRST_PART_BYTES]], fds)
    if len(data) > _FIRST_PART_BYTES:
        link.sendall(data[_FIRST_PART_BYTES:])


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    head, fds, _, _ = socket.recv_fds(link, _LENGTH_BYTES, _MAX_FDS)
    if not head:
        raise EOFError
    return marshal.loads(link.recv(int.from_bytes(head), socket.MSG_WAITALL)), fds
