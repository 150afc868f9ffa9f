"""Note the look-ups and connections that never reach the host's filter, until the host collects them."""

import contextlib
import errno
import re
import select
import socket
import struct
import threading
from typing import Any

MAX_PENDING = 100  # This many attempts fit in one reply.
LOG_GROUP = 30303  # Any number will do that a container's own firewall is unlikely to use.

# These values are from linux/netfilter/nfnetlink_log.h.
_NETLINK_NETFILTER = 12
_PACKET_MESSAGE, _CONFIG_MESSAGE = 0x400, 0x401
_BIND_COMMAND = struct.pack("HHB3x", 5, 1, 1)
_COPY_HEADERS = struct.pack("HH", 10, 2) + struct.pack(">IB3x", 128, 2)
_PAYLOAD_ATTRIBUTE = 9

_pending: dict[tuple[str, int | None], None] = {}
_packet_logs: list[socket.socket] = []
_lock = threading.RLock()


def note(host: str, port: int | None = None) -> None:
    """Note a connection or, with no port, a look-up. Repeats count once until they are collected."""
    with _lock:
        if len(_pending) < MAX_PENDING:
            _pending[re.sub(r"[^a-z0-9_.-]", "?", host[:253]), port] = None


def forget_lookup(host: str) -> None:
    """Drop a look-up that led to a connection, since the filter records that connection itself."""
    with _lock:
        _pending.pop((host, None), None)


def collect() -> list[dict[str, Any]]:
    """Return the attempts since the last call."""
    with _lock:
        # A command can end before the watching thread has read about its last packet.
        for log in _packet_logs:
            _read(log)
        found = [{"host": host, "port": port} for host, port in _pending]
        _pending.clear()
    return found


def watch_packet_log() -> None:
    """Note each TCP packet that the firewall logs to `LOG_GROUP` in this thread's network namespace."""
    log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    body = struct.pack(">BBH", socket.AF_UNSPEC, 0, LOG_GROUP) + _BIND_COMMAND + _COPY_HEADERS
    log.send(struct.pack("IHHII", 16 + len(body), _CONFIG_MESSAGE, 1, 0, 0) + body)
    log.setblocking(False)
    with _lock:
        _packet_logs.append(log)
    threading.Thread(target=_watch, args=[log], daemon=True).start()


def _watch(log: socket.socket) -> None:
    poll = select.poll()
    poll.register(log, select.POLLIN)
    while poll.poll():
        with _lock:
            _read(log)


def _read(log: socket.socket) -> None:
    """Read a bounded number of messages, so that a flood of packets cannot hold the lock for ever."""
    for _ in range(MAX_PENDING):
        try:
            message = log.recv(1 << 16)
        except OSError as error:
            if error.errno == errno.ENOBUFS:  # A flood has overflowed the socket, which still works.
                continue
            return
        with contextlib.suppress(IndexError, OSError, struct.error):
            if packet := _packet_in(message):
                ip_header_bytes = 4 * (packet[0] & 0xF)
                (port,) = struct.unpack_from(">2xH", packet, ip_header_bytes)
                note(socket.inet_ntoa(packet[16:20]), port)


def _packet_in(message: bytes) -> bytes | None:
    """Return the IP packet that a netfilter log message carries, or None if it carries none."""
    length, kind = struct.unpack_from("IH", message)
    offset = 20  # Skip the headers of netlink and netfilter.
    while kind == _PACKET_MESSAGE and offset < length:
        size, attribute = struct.unpack_from("HH", message, offset)
        if attribute == _PAYLOAD_ATTRIBUTE:
            return message[offset + 4 : offset + size]
        offset += max(4, (size + 3) & ~3)
    return None
