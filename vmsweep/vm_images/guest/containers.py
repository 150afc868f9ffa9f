"""The running containers, each with its pool of helpers."""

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

BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/moby"
IDLE_HELPERS = 4  # per user; each counts as one process against the container's limit
PF_EXITING = 0x4


class Container:
    def __init__(self, inspect: Callable[[], dict[str, Any]], networked: bool) -> None:
        info = inspect()
        spec = json.loads(Path(BUNDLES, info["Id"], "config.json").read_bytes())
        self.inspect = inspect
        self.networked = networked
        self.pid: int = info["State"]["Pid"]
        self.upper: str = info["GraphDriver"]["Data"]["UpperDir"]
        self.layers: list[str] = info["GraphDriver"]["Data"]["LowerDir"].split(":")
        self.path: str = dict(entry.partition("=")[::2] for entry in spec["process"]["env"]).get("PATH", "")
        self.command_ended_ns = 0
        self.user: str = info["Config"]["User"]
        self.restarts = info["HostConfig"]["RestartPolicy"]["Name"] not in ("", "no")
        self.cgroup = "/sys/fs/cgroup" + Path(f"/proc/{self.pid}/cgroup").read_text().split("0::")[1].strip()
        self._init = os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)
        self._idle: dict[str, list[socket.socket]] = {}
        self._view: list[int] = []
        self._forker, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-m", "agent.commands.helper"], stdin=theirs.fileno()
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

    def seen_through(self, mounts: int) -> "Container":
        other = copy.copy(self)
        other._idle, other._view, other.restarts = {}, [mounts], False
        return other

    def running(self) -> bool:
        try:
            flags = os.pread(self._init, 512, 0).rpartition(b")")[2].split()[6]
        except ProcessLookupError:
            return False
        return not int(flags) & PF_EXITING

    def _user(self, user: str | None) -> str:
        user = user or self.user
        return "" if user in ("root", "0") else user

    def ask(self, user: str | None, request: tuple[Any, ...], fds: Sequence[int] = ()) -> socket.socket:
        """Hand a request to one of `user`'s helpers, and return the link that its answer will come on."""
        while True:
            try:
                helper = self._idle[self._user(user)].pop()
            except (KeyError, IndexError):
                helper, theirs = socket.socketpair()
                with theirs:
                    helper_link.send(self._forker, self._user(user), [theirs.fileno(), *self._view])
                break
            if not select.select([helper], [], [], 0)[0]:
                break
            helper.close()  # killed while idle, when the container ran out of memory
        with contextlib.suppress(ConnectionError):  # `answer` reports a helper that has died
            helper_link.send(helper, request, fds)
        return helper

    def answer(self, user: str | None, helper: socket.socket) -> tuple[str, Any, list[int]]:
        """A helper's answer: `done`; `died`; or `stale`, if the accounts changed and it did nothing."""
        try:
            (status, value), fds = helper_link.receive(helper)
        except (EOFError, ConnectionError):
            helper.close()
            return "died", None, []
        idle = self._idle.setdefault(self._user(user), [])
        if len(idle) < IDLE_HELPERS and (status == "done" or (status == "refused" and value[0] == "os")):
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
    _containers[name] = container.seen_through(mounts)


def running(service: str) -> Container:
    """A service's container. One with a restart policy is given time to come back."""
    if _containers[service].running():
        return _containers[service]
    with _restarting:
        for _ in range(60):
            container = _containers[service]
            if container.running():
                return container
            if not container.restarts:
                break
            state = container.inspect()["State"]
            if not state["Running"]:
                break
            if state["Pid"] not in (0, container.pid):
                with contextlib.suppress(OSError):  # it has stopped once more
                    attach(service, container.inspect, container.networked)
            time.sleep(0.25)
    raise RequestRefused("stopped", f"the container of service {service!r} has stopped")


@contextlib.contextmanager
def frozen(cgroup: str) -> Iterator[None]:
    Path(cgroup, "cgroup.freeze").write_text("1")
    try:
        deadline = time.monotonic() + 2  # a process that is stuck in the kernel never freezes
        while not _counter(f"{cgroup}/cgroup.events", b"frozen") and time.monotonic() < deadline:
            time.sleep(0.001)
        yield
    finally:
        Path(cgroup, "cgroup.freeze").write_text("0")


def health(service: str) -> dict[str, Any]:
    """What has been done to the sandbox whose default service this is."""
    disk = os.statvfs("/scratch")
    report = {
        "out_of_memory": _counter("/sys/fs/cgroup/docker/memory.events", b"oom_kill") > 0,
        "out_of_processes": _counter("/sys/fs/cgroup/docker/pids.events", b"max") > 0,
        "disk_full": disk.f_bavail * disk.f_frsize < 1 << 22 or disk.f_favail == 0,
        "attempts": local_attempts.collect(),
    }
    try:
        root = f"/proc/{running(service).pid}/root"
    except RequestRefused:
        return report | {"stopped": True}
    # `bin` may be an absolute link, which from here would lead to the guest's own programs.
    shell = os.path.lexists(f"{root}/bin/sh") and os.path.lexists(f"{root}/bin")
    return report | {"no_shell": not shell}


def _counter(path: str, name: bytes) -> int:
    with open(path, "rb", buffering=0) as file:
        words = file.read(1024).split()
    return int(words[words.index(name) + 1])
