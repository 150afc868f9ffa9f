"""Stop Docker's two daemons for good, if the running containers have no further use for them.

Their timers are most of an idle guest's processor time. Their collectors of garbage also run every two minutes, and
make each clone copy memory that it could share.
"""

import itertools
import os
import signal
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

PID_FILES = ("/run/docker.pid", "/run/containerd.pid")
OUTPUT_PIPES = Path("/run/docker/containerd")


def stop_if_unneeded(containers: Collection[dict[str, Any]]) -> None:
    """Take Docker's description of each running container."""
    pipes = [list((OUTPUT_PIPES / container["Id"]).glob("*-std[oe]*")) for container in containers]
    if any(map(_needs_daemons, containers)) or not all(pipes):
        return
    # Docker will no longer read what a container's first process prints, which would block once a pipe is full.
    for pipe in itertools.chain(*pipes):
        threading.Thread(target=_discard, args=[os.open(pipe, os.O_RDWR)], daemon=True).start()
    for file in PID_FILES:
        os.kill(int(Path(file).read_text()), signal.SIGSTOP)


def _needs_daemons(container: dict[str, Any]) -> bool:
    """Tell whether Docker restarts the container, checks its health, answers its look-ups or is within its reach."""
    config = container["HostConfig"]
    return bool(
        config["RestartPolicy"]["Name"] not in ("", "no")
        or container["State"].get("Health")
        or config["NetworkMode"] != "none"
        or config["Privileged"]
        or config["PidMode"]
    )


def _discard(pipe: int) -> None:
    while os.read(pipe, 1 << 16):
        continue
