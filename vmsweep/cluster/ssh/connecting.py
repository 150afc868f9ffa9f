"""Log in to a host, through its jump hosts, and run things there."""

import contextlib
import logging
import os
import socket
import subprocess
from collections import deque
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

TIMEOUT_SECONDS = 30
MAX_JUMPS = 8
KEEPALIVE_SECONDS = 15
OUTPUT_TAIL_LINES = 15

# With no handler, paramiko prints a traceback beside our own message.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


@contextlib.contextmanager
def connected(destination: str) -> Iterator[paramiko.Transport]:
    """Log in to a destination with the user's own SSH configuration, keys and known hosts."""
    with contextlib.ExitStack() as stack:
        yield _log_in(stack, config.resolve(destination), via=None, depth=0)


@contextlib.contextmanager
def with_keys(target: Target, private_key: paramiko.PKey, host_key: str) -> Iterator[paramiko.Transport]:
    """Log in to a host that vmsweep launched, with a given key. The host's key was learned by another route."""
    kind, key = host_key.split()[:2]
    with contextlib.ExitStack() as stack:
        link = _open_link(stack, target, via=None, depth=0)
        known = host_keys.KnownHostEntry(marker=None, kind=kind, key=key, file=Path("/dev/null"))
        yield _authenticate(stack, target, link, known=[known], keys=iter([private_key]))


def _log_in(
    stack: contextlib.ExitStack, target: Target, via: paramiko.Transport | None, depth: int
) -> paramiko.Transport:
    link = _open_link(stack, target, via, depth)
    return _authenticate(stack, target, link, known=host_keys.entries(target), keys=_keys(stack, target))


def _open_link(stack: contextlib.ExitStack, target: Target, via: paramiko.Transport | None, depth: int) -> Any:
    """Return a socket, or a channel that acts as one, which leads to the target's SSH port.

    `via` is a jump host to go through, and `depth` counts the jumps that have led here.
    """
    if depth > MAX_JUMPS:
        raise InputError(f"The jump hosts of {target.name} go round in a circle. Check ProxyJump in ~/.ssh/config.")
    # Of ProxyJump and ProxyCommand, the one that the configuration gives first counts.
    proxy_option = next((name for name in target.options if name in ("proxyjump", "proxycommand")), None)
    if not via and proxy_option == "proxyjump" and target.options["proxyjump"].lower() != "none":
        for jump in target.options["proxyjump"].split(","):
            via = _log_in(stack, config.resolve(jump.strip()), via, depth + 1)
    try:
        if via:
            destination = (target.host, target.port)
            return via.open_channel("direct-tcpip", destination, ("127.0.0.1", 0), timeout=TIMEOUT_SECONDS)
        if proxy_option == "proxycommand" and target.options["proxycommand"]:
            return _start_proxy(stack, target.options["proxycommand"])
        link = stack.enter_context(socket.create_connection((target.host, target.port), TIMEOUT_SECONDS))
    except (OSError, paramiko.SSHException) as error:
        raise ConnectionLost(f"Cannot reach {target.name} at {target.host}, port {target.port}: {error}.") from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _start_proxy(stack: contextlib.ExitStack, command: str) -> socket.socket:
    """Run a ProxyCommand on a socket. Paramiko's own wrapper for that spins once the command has ended."""
    ours, theirs = map(stack.enter_context, socket.socketpair())
    proxy = subprocess.Popen(command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True)
    stack.enter_context(proxy)
    stack.callback(proxy.kill)
    theirs.close()
    return ours


def _authenticate(
    stack: contextlib.ExitStack,
    target: Target,
    link: Any,
    known: list[host_keys.KnownHostEntry],
    keys: Iterator[paramiko.PKey],
) -> paramiko.Transport:
    """Start SSH on a link, check the host's key against `known`, and log in with the first key that works."""
    transport = stack.enter_context(paramiko.Transport(link, default_window_size=16 << 20))
    transport.use_compression()
    # A host may have several keys, so ask first for the kinds that known_hosts has.
    kinds = {entry.kind.replace("ssh-rsa", "rsa-sha2-512") for entry in known}
    options = transport.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in kinds)
    try:
        transport.start_client(timeout=TIMEOUT_SECONDS)
        host_keys.check(target, known, transport.get_remote_server_key())
        with contextlib.suppress(paramiko.AuthenticationException):
            transport.auth_none(target.user)  # This succeeds on a network that vouches for its users.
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
    transport.set_keepalive(KEEPALIVE_SECONDS)
    return transport


class _Agent(AgentSSH):
    """A client for the SSH agent on a given socket. Paramiko's own client knows only the socket in the environment."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._connect(link)  # type: ignore[attr-defined]


def _keys(stack: contextlib.ExitStack, target: Target) -> Iterator[paramiko.PKey]:
    """Yield the keys to log in with. Those that the configuration names come first, since a host allows few tries."""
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
            continue  # The file is missing, or has a passphrase.
        yield key
    if target.options.get("identitiesonly", "no").lower() != "yes":
        yield from in_agent


def run_script(transport: paramiko.Transport, script: bytes, on_line: Callable[[str], None]) -> tuple[int, str]:
    """Run a script in bash, and pass each line of its output to `on_line`. Return its status and its last lines."""
    with transport.open_session(timeout=TIMEOUT_SECONDS) as channel:
        channel.set_combine_stderr(True)
        channel.exec_command("""bash -c 'eval "$(cat)"'""")
        channel.sendall(script)
        channel.shutdown_write()
        lines: deque[str] = deque(maxlen=OUTPUT_TAIL_LINES)
        for line in channel.makefile("rb"):
            lines.append(bytes(line).decode(errors="replace").rstrip())
            on_line(lines[-1])
        return channel.recv_exit_status(), "\n".join(lines)


def start_rpc_server(transport: paramiko.Transport, name: str) -> RpcClient:
    """Start an RPC server on a host, and return a client for it. Messages call the host `name`."""
    try:
        channel = transport.open_session(timeout=TIMEOUT_SECONDS)
        channel.exec_command(f"python3 -I -c '{rpc_client.LOADER}'")
    except (OSError, EOFError, paramiko.SSHException) as error:
        raise ConnectionLost(f"Cannot run a command on {name}: {error}.") from None
    try:
        return rpc_client.over_streams(name, channel.sendall, _LineReader(channel).read)
    except ConnectionLost:
        if channel.recv_stderr_ready():
            stderr = channel.recv_stderr(100_000).decode(errors="replace").strip()[-500:]
            raise InputError(f"{name} needs Python 3.11 or later as python3: {stderr}") from None
        raise


def server_address(rpc: RpcClient) -> str:
    """Return the address at which a host accepted our SSH connection."""
    # The variable holds the client's address and port, and then the server's address and port.
    fields: list[str] = rpc.call("nodes.environment_variable", "SSH_CONNECTION").split()
    if len(fields) < 3:
        raise InputError(f"{rpc.name} does not say at which address it was reached. Give that with --head-address.")
    return fields[2]


class _LineReader:
    """Reads lines from a channel. Paramiko's own reader takes quadratic time on a long line."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()
        channel.settimeout(TIMEOUT_SECONDS)

    def read(self) -> bytes:
        """Return the next line, or no bytes if the channel has closed or the line is too long."""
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
        """Raise `TimeoutError` unless the host still answers.

        A call may rightly take long. But after a laptop has slept, the connection may be dead without any sign of it.
        """
        transport = self._channel.get_transport()
        try:
            with contextlib.suppress(paramiko.ChannelException):  # A refusal is an answer too.
                transport.open_session(timeout=TIMEOUT_SECONDS).close()
        except paramiko.SSHException:
            raise TimeoutError(f"it has been silent for {2 * TIMEOUT_SECONDS} s") from None
