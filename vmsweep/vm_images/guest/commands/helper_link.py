"""Messages, with open files attached, between the agent and its helpers."""

import marshal
import socket
from collections.abc import Sequence
from typing import Any


def send(link: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(message)
    socket.send_fds(link, [len(data).to_bytes(4) + data[:4096]], fds)
    if len(data) > 4096:
        link.sendall(data[4096:])


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    head, fds, _, _ = socket.recv_fds(link, 4, 3)
    if not head:
        raise EOFError
    return marshal.loads(link.recv(int.from_bytes(head), socket.MSG_WAITALL)), fds
