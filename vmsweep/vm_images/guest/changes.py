"""Take a container's file changes out, and put them into another. The host never unpacks them."""

import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import confine, containers, layer_changes
from .errors import Refusal

CLONE_FS = 0x200

_marks: dict[str, layer_changes.Listing] = {}


def mark(service: str) -> None:
    _marks[service] = layer_changes.scan(containers.running(service).upper)


def since_mark(service: str, exclude: list[str], limit: int) -> tuple[dict[str, Any], bytes]:
    container = containers.running(service)
    try:
        with containers.frozen(container.cgroup):
            return {}, layer_changes.pack(container.upper, _marks.get(service, {}), frozenset(exclude), limit)
    except (layer_changes.TooLarge, OSError) as error:  # such as a path that is too long
        raise Refusal("too_large", str(error)) from None


def apply(service: str, payload: bytes) -> None:
    root = f"/proc/{containers.running(service).pid}/root"

    def inside() -> None:
        # This thread alone gets the container's root, so that no link in the archive leads out of it.
        confine.unshare(CLONE_FS)
        os.chroot(root)
        os.chdir("/")
        layer_changes.unpack("/", payload)

    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(inside).result()
    except (OSError, tarfile.TarError, EOFError) as error:
        raise Refusal("os", str(error), getattr(error, "errno", None) or 22) from None
