"""Catch containers' outgoing TCP connections, and hold them for the host's filter to collect.

Nothing here is trusted: the VM has no network card, and the host decides every connection. A look-up is
answered at once with a made-up address, so that the host gets the name and resolves it itself.
"""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import queue
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

SO_ORIGINAL_DST = 80
FIRST_MADE_UP = ipaddress.IPv4Address("198.18.0.2")  # a range kept for benchmarks; .1 is Docker's `dns`
OWN_ADDRESS = "198.19.255.254"

# What has no route of its own goes to the loopback device, and from there to our sockets.
_ROUTES = f"address add {OWN_ADDRESS}/32 dev lo\nroute replace default dev lo src {OWN_ADDRESS}\n"
_RULES = """
table ip vmsweep {{
    chain out {{
        type nat hook output priority -50
        oifname != "lo" accept
        fib daddr type local accept
        udp dport 53 redirect to :{dns}
        meta l4proto tcp redirect to :{tcp}
    }}
}}
"""

_namespaces: set[int] = set()
_addresses: dict[str, bytes] = {}
_names: dict[bytes, str] = {}
_naming = threading.Lock()
_waiting: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
_connections: dict[int, socket.socket] = {}
_numbers = itertools.count(1)


def catch(pid: int) -> None:
    """Catch the connections made in this process's network namespace."""
    path = f"/proc/{pid}/ns/net"
    if (namespace := os.stat(path).st_ino) in _namespaces:
        return
    _namespaces.add(namespace)

    def inside() -> None:
        with open(path) as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "setns")
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.1", 0))
        rules = _RULES.format(tcp=listener.getsockname()[1], dns=resolver.getsockname()[1])
        subprocess.run(["ip", "-batch", "-"], input=_ROUTES, text=True, check=True)
        subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
        threading.Thread(target=_listen, args=[listener], daemon=True).start()
        threading.Thread(target=_answer, args=[resolver], daemon=True).start()

    with ThreadPoolExecutor(1) as thread:  # a namespace is joined by one thread, which then ends
        thread.submit(inside).result()


def _answer(resolver: socket.socket) -> None:
    while True:
        query, client = resolver.recvfrom(1500)
        with contextlib.suppress(IndexError, OSError):
            labels, end = [], 12
            while length := query[end]:
                labels.append(query[end + 1 : end + 1 + length].decode("latin-1").lower())
                end += 1 + length
            question = query[12 : end + 5]
            record = b""
            if question[-4:-2] == b"\0\1":  # an IPv4 address; every other kind of record is absent
                record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + _address_for(".".join(labels))
            resolver.sendto(query[:2] + struct.pack(">5H", 0x8180, 1, bool(record), 0, 0) + question + record, client)


def _address_for(name: str) -> bytes:
    with _naming:
        if name not in _addresses:
            _addresses[name] = (FIRST_MADE_UP + len(_addresses)).packed
            _names[_addresses[name]] = name
        return _addresses[name]


def _listen(listener: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            port, address = struct.unpack_from(">2xH4s", connection.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16))
            _connections[number := next(_numbers)] = connection
            _waiting.put({"connection": number, "host": _names.get(address) or socket.inet_ntoa(address), "port": port})


def accept() -> dict[str, Any]:
    return _waiting.get()


def receive(connection: int, size: int) -> tuple[dict[str, Any], bytes]:
    """Empty at the end."""
    try:
        return {}, _connections[connection].recv(size)
    except (KeyError, OSError):
        return {"closed": True}, b""


def send(connection: int, payload: bytes = b"") -> dict[str, Any]:
    """With no payload, say that no more will come."""
    try:
        if payload:
            _connections[connection].sendall(payload)
        else:
            _connections[connection].shutdown(socket.SHUT_WR)
    except (KeyError, OSError):
        return {"closed": True}
    return {}


def close(connection: int, reset: bool) -> None:
    with contextlib.suppress(KeyError, OSError), _connections.pop(connection) as held:
        if reset:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        held.shutdown(socket.SHUT_RD)  # wakes a `receive`
