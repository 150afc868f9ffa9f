"""Track the running containers, and keep a pool of helper processes for each.

A helper is already confined to its container as one user, and starts commands or opens files there.
`commands/helper.py` holds the code that it runs.
"""

import contextlib
import copy
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .commands import helper_link
from .errors import RequestRefused
from .network import interception, local_attempts
from .resources import limits

BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/moby"
MAX_IDLE_HELPERS = 4  # This is per user. Each helper counts against the container's limit on processes.
PF_EXITING = 0x4  # The kernel sets this flag in /proc/PID/stat when a process begins to exit.
RESTART_CHECKS = 60
RESTART_CHECK_SECONDS = 0.25
FREEZE_SECONDS = 2  # The wait is bounded because a process that is stuck in the kernel never freezes.


class Container:
    """This represents the running container of one service, with the process that forks its helpers."""

    def __init__(self, inspect: Callable[[], dict[str, Any]], networked: bool) -> None:
        info = inspect()
        spec = json.loads(Path(BUNDLES, info["Id"], "config.json").read_bytes())
        self.inspect = inspect
        self.networked = networked
        self.pid: int = info["State"]["Pid"]
        self.upper: str = info["GraphDriver"]["Data"]["UpperDir"]
        self.layers: list[str] = info["GraphDriver"]["Data"]["LowerDir"].split(":")
        self.path_variable: str = dict(entry.partition("=")[::2] for entry in spec["process"]["env"]).get("PATH", "")
        self.command_ended_ns = 0
        self.user: str = info["Config"]["User"]
        self.restarts = info["HostConfig"]["RestartPolicy"]["Name"] not in ("", "no")
        self.cgroup = "/sys/fs/cgroup" + Path(f"/proc/{self.pid}/cgroup").read_text().split("0::")[1].strip()
        self._init_stat = os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)
        self._idle_helpers: dict[str, list[socket.socket]] = {}
        self._view_fds: list[int] = []
        self._forker, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-m", "agent.commands.helper"], stdin=child_end.fileno()
            )
        description = {
            "pid": self.pid,
            "cgroup": self.cgroup,
            "process": spec["process"],
            "seccomp": "seccomp" in spec["linux"],
            "group_add": info["HostConfig"].get("GroupAdd") or [],
        }
        helper_link.send(self._forker, description)
        interception.catch(self.pid, networked)

    def with_mount_namespace(self, mounts: int) -> "Container":
        """Return a view of this container whose helpers join the mount namespace with the descriptor `mounts`."""
        other = copy.copy(self)
        other._idle_helpers = {}
        other._view_fds = [mounts]
        other.restarts = False
        return other

    def is_running(self) -> bool:
        try:
            flags = os.pread(self._init_stat, 512, 0).rpartition(b")")[2].split()[6]
        except ProcessLookupError:
            return False
        return not int(flags) & PF_EXITING

    def _effective_user(self, user: str | None) -> str:
        """Return the user that a request runs as. Every spelling of root becomes "", so that they share helpers."""
        user = user or self.user
        return "" if user in ("root", "0") else user

    def ask(self, user: str | None, request: tuple[Any, ...], fds: Sequence[int] = ()) -> socket.socket:
        """Hand a request to one of `user`'s helpers, and return the link that its answer will come on."""
        while True:
            try:
                helper = self._idle_helpers[self._effective_user(user)].pop()
            except (KeyError, IndexError):
                helper, child_end = socket.socketpair()
                with child_end:
                    helper_link.send(self._forker, self._effective_user(user), [child_end.fileno(), *self._view_fds])
                break
            if not select.select([helper], [], [], 0)[0]:
                break
            helper.close()  # It was killed while idle, when the container ran out of memory.
        with contextlib.suppress(ConnectionError):  # `answer` reports a helper that has died.
            helper_link.send(helper, request, fds)
        return helper

    def answer(self, user: str | None, helper: socket.socket) -> tuple[str, Any, list[int]]:
        """Wait for a helper's answer, and return its status, its value and the descriptors that came with it.

        The status is `done`, `died` or `stale`. A helper answers `stale` and does nothing if the container's account
        files have changed since it started, so the caller must ask again.
        """
        try:
            (status, value), fds = helper_link.receive(helper)
        except (EOFError, ConnectionError):
            helper.close()
            return "died", None, []
        is_reusable = status == "done" or (status == "refused" and value[0] == "os")
        idle = self._idle_helpers.setdefault(self._effective_user(user), [])
        if len(idle) < MAX_IDLE_HELPERS and is_reusable:
            idle.append(helper)
        else:
            helper.close()
        if status == "refused":
            raise RequestRefused(*value)
        return status, value, fds


_containers: dict[str, Container] = {}
_restarting = threading.Lock()


def attach(service: str, inspect: Callable[[], dict[str, Any]], networked: bool) -> None:
    _containers[service] = Container(inspect, networked)


def add_view(name: str, container: Container, mounts: int) -> None:
    """Register a view of the container in another mount namespace, so that requests can name it as a service."""
    _containers[name] = container.with_mount_namespace(mounts)


def running(service: str) -> Container:
    """Return a service's running container. A container with a restart policy is given time to come back."""
    if _containers[service].is_running():
        return _containers[service]
    with _restarting:
        for _ in range(RESTART_CHECKS):
            container = _containers[service]
            if container.is_running():
                return container
            if not container.restarts:
                break
            state = container.inspect()["State"]
            if not state["Running"]:
                break
            if state["Pid"] not in (0, container.pid):
                with contextlib.suppress(OSError):  # The container has stopped again.
                    attach(service, container.inspect, container.networked)
            time.sleep(RESTART_CHECK_SECONDS)
    raise RequestRefused("stopped", f"the container of service {service!r} has stopped")


def set_frozen(cgroup: str, is_frozen: bool) -> None:
    """Pause every process in the cgroup, or let them all go on."""
    Path(cgroup, "cgroup.freeze").write_text(str(int(is_frozen)))
    deadline = time.monotonic() + FREEZE_SECONDS
    while is_frozen and not _read_counter(f"{cgroup}/cgroup.events", b"frozen") and time.monotonic() < deadline:
        time.sleep(0.001)


@contextlib.contextmanager
def frozen(cgroup: str) -> Iterator[None]:
    """Pause every process in the cgroup while the block runs."""
    try:
        set_frozen(cgroup, True)
        yield
    finally:
        set_frozen(cgroup, False)


def health(service: str) -> dict[str, Any]:
    """Report damage to the sandbox, and its new network attempts. `service` is the sandbox's default service."""
    exhausted = limits.exhausted()
    report = {
        "out_of_memory": limits.count("memory.events", b"oom_kill") > 0,
        "out_of_processes": limits.count("pids.events", b"max") > 0,
        "disk_full": "disk" in exhausted,
        "exhausted": exhausted,
        "attempts": local_attempts.collect(),
    }
    try:
        root = f"/proc/{running(service).pid}/root"
    except RequestRefused:
        return report | {"stopped": True}
    # `bin` may be an absolute link, which from here would lead to the guest's own programs.
    has_shell = os.path.lexists(f"{root}/bin/sh") and os.path.lexists(f"{root}/bin")
    return report | {"no_shell": not has_shell}


def _read_counter(path: str, name: bytes) -> int:
    with open(path, "rb", buffering=0) as file:
        words = file.read(1024).split()
    return int(words[words.index(name) + 1])
