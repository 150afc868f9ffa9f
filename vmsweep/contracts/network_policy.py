"""Decide which connections a VM may make. This is pure: the network filter resolves names, and then asks here."""

import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from vmsweep.common.errors import InputError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

NODE = "host.docker.internal"
"""What a container calls the node's own 127.0.0.1."""
MAX_RULES = 1000
CLOSED = "the network is closed"
NOT_ON_THE_TASKS_LIST = "it is not on the task's own list"

_LABELS = r"(?:[a-z0-9_-]{1,63}\.)*(?!\d+$|0x[0-9a-f]*$)[a-z0-9_-]{1,63}"  # never what a resolver reads as a number
_ENTRY = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
# IPv6 addresses that a gateway turns into IPv4 ones: NAT64, 6to4, Teredo, and two deprecated forms.
_TRANSLATED = [ipaddress.ip_network(text) for text in ("64:ff9b::/32", "2002::/16", "2001::/32", "::/8", "fec0::/10")]
# Azure's metadata service, and a range that older Pythons take for global.
_NOT_PUBLIC = [ipaddress.ip_network(text) for text in ("168.63.129.16/32", "192.0.0.0/24")]


def as_address(text: str) -> Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_name(text: str) -> bool:
    return len(text) <= 253 and re.fullmatch(_LABELS, text) is not None


def is_public(address: Address) -> bool:
    special = address.is_multicast or address.is_reserved or any(address in n for n in [*_TRANSLATED, *_NOT_PUBLIC])
    return address.is_global and not special


@dataclass(frozen=True)
class NetworkPolicy:
    public: bool = False
    rules: frozenset[tuple[str, int | None]] = frozenset()
    """A name, a `*.` wildcard or an address; and a port, or None for any."""

    @classmethod
    def parse(cls, text: str) -> Self:
        words = [word.lower() for word in re.split(r"[,\s]+", text) if word]
        if words == ["none"]:
            return cls()
        if not words or "none" in words or len(words) > MAX_RULES:
            raise InputError(
                f"The network {text[:100]!r} must be none, public, or up to {MAX_RULES} hosts with commas."
            )
        return cls("public" in words, frozenset(_rule(word) for word in words if word != "public"))

    def __str__(self) -> str:
        """The same for any spelling of one policy."""
        hosts = ((f"[{host}]" if ":" in host else host) + (f":{port}" if port else "") for host, port in self.rules)
        return ",".join(["public"] * self.public + sorted(hosts)) or "none"

    @property
    def closed(self) -> bool:
        return not self.public and not self.rules

    def _lists(self, host: str, port: int | None) -> bool:
        if port is None:
            return any(listed == host for listed, _ in self.rules)
        return (host, port) in self.rules or (host, None) in self.rules

    def host_refusal(self, host: str, port: int | None) -> str | None:
        """Say why a host is refused at this port or, with no port, at every port.

        The filter asks before any look-up, so that a name that is not allowed never reaches a DNS server.
        """
        if address := as_address("127.0.0.1" if host == NODE else host):
            patterns = [str(address)]
        elif is_name(host):
            patterns = [host, *(f"*{host[dot.start() :]}" for dot in re.finditer(r"\.", host))]
        else:
            return "it is not a host's name or address"
        return None if self.public or any(self._lists(each, port) for each in patterns) else "it is not on the list"

    def address_refusal(self, address: Address, port: int, own: Collection[Address]) -> str | None:
        """Asked of each address of an allowed host. `own` are the node's."""
        if self._lists(str(address), port):
            return None
        if not is_public(address):
            return f"{address} is not a public address"
        return f"{address} is this node's own address" if address in own else None


@dataclass
class NarrowedPolicy:
    """A run's policy, less what the task's own leaves out."""

    run: NetworkPolicy
    task: NetworkPolicy | None = None

    def host_refusal(self, host: str, port: int | None) -> str | None:
        """Say why a host is refused. The task's refusal comes first, since no `--network` would change it."""
        if self.task and self.task.host_refusal(host, port):
            return NOT_ON_THE_TASKS_LIST
        return CLOSED if self.run.closed else self.run.host_refusal(host, port)


def _rule(word: str) -> tuple[str, int | None]:
    if address := as_address(word):
        return str(address), None
    if found := _ENTRY.fullmatch(word):
        host, port = (found["v6"] or found["host"]).removesuffix("."), found["port"] and int(found["port"])
        address = as_address("127.0.0.1" if host in (NODE, "localhost") else host)
        if (address or is_name(host.removeprefix("*."))) and (port is None or 0 < int(port) < 65536):
            return str(address or host), port or None
    raise InputError(
        f"{word[:100]!r} in the network's list is not a host. Write a name, *.name or one address, "
        "with :port if you wish, and with no scheme or path."
    )
