"""Log in to a host, through its jump hosts, and run things there."""

import contextlib
import logging
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paramiko
from paramiko.agent import AgentSSH
from paramiko.pkey import UnknownKeyType

from vmsweep.cluster.ssh import config, host_keys
from vmsweep.cluster.ssh.config import Target
from vmsweep.cluster.transport import rpc_client
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.errors import InputError

SECONDS = 30
MAX_JUMPS = 8
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or it prints a traceback beside our message


@contextlib.contextmanager
def connected(destination: str) -> Iterator[paramiko.Transport]:
    with contextlib.ExitStack() as stack:
        yield _log_in(stack, config.resolve(destination), None, 0)


@contextlib.contextmanager
def with_keys(target: Target, own: paramiko.PKey, host_key: str) -> Iterator[paramiko.Transport]:
    """To a host that we made, and whose key came by another way."""
    kind, key = host_key.split()[:2]
    with contextlib.ExitStack() as stack:
        link = _link(stack, target, None, 0)
        yield _session(stack, target, link, [host_keys.KnownHostEntry(None, kind, key, Path("/dev/null"))], iter([own]))


def _log_in(
    stack: contextlib.ExitStack, target: Target, via: paramiko.Transport | None, depth: int
) -> paramiko.Transport:
    return _session(stack, target, _link(stack, target, via, depth), host_keys.entries(target), _keys(stack, target))


def _link(stack: contextlib.ExitStack, target: Target, via: paramiko.Transport | None, depth: int) -> Any:
    if depth > MAX_JUMPS:
        raise InputError(f"The jump hosts of {target.name} go round in a circle. Check ProxyJump in ~/.ssh/config.")
    first = next((name for name in target.options if name in ("proxyjump", "proxycommand")), None)
    jumps = target.options["proxyjump"] if first == "proxyjump" else "none"
    for jump in jumps.split(",") if not via and jumps.lower() != "none" else []:
        via = _log_in(stack, config.resolve(jump.strip()), via, depth + 1)
    try:
        if via:
            return via.open_channel("direct-tcpip", (target.host, target.port), ("127.0.0.1", 0), timeout=SECONDS)
        if first == "proxycommand" and (command := target.options[first]):
            # On a socket, since paramiko's own wrapper spins once the command has ended.
            ours, theirs = map(stack.enter_context, socket.socketpair())
            proxy = subprocess.Popen(
                command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
            )
            stack.enter_context(proxy)
            stack.callback(proxy.kill)
            theirs.close()
            return ours
        link = stack.enter_context(socket.create_connection((target.host, target.port), SECONDS))
    except (OSError, paramiko.SSHException) as error:
        raise ConnectionLost(f"Cannot reach {target.name} at {target.host}, port {target.port}: {error}.") from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _session(
    stack: contextlib.ExitStack,
    target: Target,
    link: Any,
    known: list[host_keys.KnownHostEntry],
    keys: Iterator[paramiko.PKey],
) -> paramiko.Transport:
    transport = stack.enter_context(paramiko.Transport(link, default_window_size=16 << 20))
    transport.use_compression()
    kinds = {entry.kind.replace("ssh-rsa", "rsa-sha2-512") for entry in known}
    options = transport.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in kinds)
    try:
        transport.start_client(timeout=SECONDS)
        host_keys.check(target, known, transport.get_remote_server_key())
        with contextlib.suppress(paramiko.AuthenticationException):
            transport.auth_none(target.user)  # as on a network that vouches for its users
        while not transport.is_authenticated() and (key := next(keys, None)):
            with contextlib.suppress(paramiko.AuthenticationException):
                transport.auth_publickey(target.user, key)
    except (OSError, EOFError, paramiko.SSHException) as error:
        raise ConnectionLost(f"Cannot log in to {target.name}: {error or 'it closed the connection'}.") from None
    if not transport.is_authenticated():
        raise InputError(
            f"{target.name} accepts none of your keys for the user {target.user}. Passwords are not used, and a key "
            "with a passphrase must be in the agent: see `ssh-copy-id` and `ssh-add`."
        )
    transport.set_keepalive(15)
    return transport


class _Agent(AgentSSH):
    """Paramiko's own knows only the socket in the environment."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._connect(link)  # type: ignore[attr-defined]


def _keys(stack: contextlib.ExitStack, target: Target) -> Iterator[paramiko.PKey]:
    """Those that the configuration names come first, since a host allows only a few tries."""
    in_agent: list[paramiko.PKey] = []
    path = target.options.get("identityagent", "SSH_AUTH_SOCK")
    with contextlib.suppress(OSError, paramiko.SSHException):
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.connect(os.path.expandvars("$SSH_AUTH_SOCK" if path == "SSH_AUTH_SOCK" else os.path.expanduser(path)))
        in_agent += _Agent(link).get_keys()
    for file in target.identities:
        public = file if file.suffix == ".pub" else Path(f"{file}.pub")
        text = public.read_text(errors="replace") if public.is_file() else ""
        if named := [key for key in in_agent if key.get_base64() in text]:
            in_agent.remove(named[0])
            yield named[0]
            continue
        try:
            key = paramiko.PKey.from_path(file)
        except (OSError, ValueError, TypeError, paramiko.SSHException, UnknownKeyType):
            continue  # it is missing, or has a passphrase
        yield key
    if target.options.get("identitiesonly", "no").lower() != "yes":
        yield from in_agent


def run_script(transport: paramiko.Transport, script: bytes, told: Callable[[str], None]) -> tuple[int, str]:
    """In bash. Returns its status and the end of its output."""
    with transport.open_session(timeout=SECONDS) as channel:
        channel.set_combine_stderr(True)
        channel.exec_command("""bash -c 'eval "$(cat)"'""")
        channel.sendall(script)
        channel.shutdown_write()
        lines: list[str] = []
        for line in channel.makefile("rb"):
            lines = [*lines[-14:], bytes(line).decode(errors="replace").rstrip()]
            told(lines[-1])
        return channel.recv_exit_status(), "\n".join(lines)


def start_rpc_server(transport: paramiko.Transport, name: str) -> RpcClient:
    try:
        channel = transport.open_session(timeout=SECONDS)
        channel.exec_command(f"python3 -I -c '{rpc_client.LOADER}'")
    except (OSError, EOFError, paramiko.SSHException) as error:
        raise ConnectionLost(f"Cannot run a command on {name}: {error}.") from None
    try:
        return rpc_client.over_streams(name, channel.sendall, _Lines(channel).read)
    except ConnectionLost:
        if channel.recv_stderr_ready():
            said = channel.recv_stderr(100_000).decode(errors="replace").strip()[-500:]
            raise InputError(f"{name} needs Python 3.11 or later as python3: {said}") from None
        raise


def server_address(rpc: RpcClient) -> str:
    """Return the address at which a host accepted our SSH connection."""
    # The variable holds the client's address and port, and then the server's address and port.
    fields: list[str] = rpc.call("nodes.environment_variable", "SSH_CONNECTION").split()
    if len(fields) < 3:
        raise InputError(f"{rpc.name} does not say at which address it was reached. Give that with --head-address.")
    return fields[2]


class _Lines:
    """Paramiko's own reader takes quadratic time on a long line."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()
        channel.settimeout(SECONDS)

    def read(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0 and len(self._buffer) < rpc_client.MAX_REPLY_BYTES:
            searched = len(self._buffer)
            try:
                if not (chunk := self._channel.recv(1 << 20)):
                    break
                self._buffer += chunk
            except TimeoutError:
                self._require_answer()
        line = bytes(self._buffer[: end + 1])
        del self._buffer[: end + 1]
        return line

    def _require_answer(self) -> None:
        """A call may take long. But after a laptop has slept, the other end may be gone with nothing to say so."""
        transport = self._channel.get_transport()
        try:
            with contextlib.suppress(paramiko.ChannelException):  # a refusal is an answer too
                transport.open_session(timeout=SECONDS).close()
        except paramiko.SSHException:
            raise TimeoutError(f"it has been silent for {2 * SECONDS} s") from None
