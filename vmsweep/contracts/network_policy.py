"""Decide which connections a VM may make. This is pure: the network filter resolves names, and then asks here."""

import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from vmsweep.common.errors import InputError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

NODE = "host.docker.internal"
"""A container reaches the node's own 127.0.0.1 under this name."""
MAX_RULES = 1000
CLOSED = "the network is closed"
NOT_ON_THE_TASKS_LIST = "it is not on the task's own list"

_MAX_NAME_LENGTH = 253  # DNS sets this limit.
_MAX_PORT = 65535
# The last label must not be a number, since a resolver would then read the whole name as an address.
_LABELS = r"(?:[a-z0-9_-]{1,63}\.)*(?!\d+$|0x[0-9a-f]*$)[a-z0-9_-]{1,63}"
_ENTRY = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
# A gateway turns these IPv6 addresses into IPv4 ones: NAT64, 6to4, Teredo, and two deprecated forms.
_TRANSLATED = [ipaddress.ip_network(text) for text in ("64:ff9b::/32", "2002::/16", "2001::/32", "::/8", "fec0::/10")]
# The first is Azure's metadata service, and the second is a range that older Pythons wrongly take for global.
_NOT_PUBLIC = [ipaddress.ip_network(text) for text in ("168.63.129.16/32", "192.0.0.0/24")]


def as_address(text: str) -> Address | None:
    """Parse an IP address, or return None if the text is not one. An IPv4-mapped address becomes an IPv4 address."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_name(text: str) -> bool:
    """Tell whether a text is a valid host name in lower case."""
    return len(text) <= _MAX_NAME_LENGTH and re.fullmatch(_LABELS, text) is not None


def is_public(address: Address) -> bool:
    """Tell whether an address belongs to the public internet, and cannot lead into a private network."""
    if address.is_multicast or address.is_reserved:
        return False
    return address.is_global and not any(address in network for network in [*_TRANSLATED, *_NOT_PUBLIC])


@dataclass(frozen=True)
class NetworkPolicy:
    """A policy says what a VM may connect to: nothing, the public internet, listed hosts, or both of those."""

    public: bool = False
    rules: frozenset[tuple[str, int | None]] = frozenset()
    """Each rule is a host and a port. The host is a name, a `*.` wildcard or an address. A port of None allows any."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a value of `--network`. Raise `InputError` if it is malformed."""
        words = [word.lower() for word in re.split(r"[,\s]+", text) if word]
        if words == ["none"]:
            return cls()
        if not words or "none" in words or len(words) > MAX_RULES:
            raise InputError(
                f"The network {text[:100]!r} must be none, public, or up to {MAX_RULES} hosts with commas."
            )
        return cls("public" in words, frozenset(_parse_rule(word) for word in words if word != "public"))

    def __str__(self) -> str:
        """Return the policy in a canonical form, which is the same however the policy was spelled."""
        words = sorted(_format_rule(host, port) for host, port in self.rules)
        if self.public:
            words.insert(0, "public")
        return ",".join(words) or "none"

    @property
    def closed(self) -> bool:
        return not self.public and not self.rules

    def _lists(self, host: str, port: int | None) -> bool:
        """Tell whether a rule has exactly this host, at this port or, if `port` is None, at some port."""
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
        """Say why an address of an allowed host is refused, or return None. `own` holds the node's own addresses."""
        if self._lists(str(address), port):
            return None
        if not is_public(address):
            return f"{address} is not a public address"
        return f"{address} is this node's own address" if address in own else None


@dataclass
class NarrowedPolicy:
    """This allows a host only if the run's policy and the task's own policy both allow it."""

    run: NetworkPolicy
    task: NetworkPolicy | None = None

    def host_refusal(self, host: str, port: int | None) -> str | None:
        """Say why a host is refused. The task's refusal comes first, since no `--network` would change it."""
        if self.task and self.task.host_refusal(host, port):
            return NOT_ON_THE_TASKS_LIST
        return CLOSED if self.run.closed else self.run.host_refusal(host, port)


def _format_rule(host: str, port: int | None) -> str:
    text = f"[{host}]" if ":" in host else host
    return f"{text}:{port}" if port else text


def _parse_rule(word: str) -> tuple[str, int | None]:
    if address := as_address(word):
        return str(address), None
    if found := _ENTRY.fullmatch(word):
        host = (found["v6"] or found["host"]).removesuffix(".")
        port = int(found["port"]) if found["port"] else None
        address = as_address("127.0.0.1" if host in (NODE, "localhost") else host)
        if (address or is_name(host.removeprefix("*."))) and (port is None or 0 < port <= _MAX_PORT):
            return str(address or host), port
    raise InputError(
        f"{word[:100]!r} in the network's list is not a host. Write a name, *.name or one address, "
        "with :port if you request, and with no scheme or path."
    )
