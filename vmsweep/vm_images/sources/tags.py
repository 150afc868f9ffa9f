"""Remember the digest that each tag last stood for, for use while its registry is at the pull limit."""

import contextlib
import re
from dataclasses import astuple
from pathlib import Path

from vmsweep.common import atomic
from vmsweep.common.hashing import fingerprint
from vmsweep.vm_images.cache import entries
from vmsweep.vm_images.sources import names


def remember(name: str, digest: str) -> None:
    path = _path(name)
    with contextlib.suppress(OSError):  # Without the record, a sweep at the limit only has to wait.
        atomic.write(path, digest.encode(), shared=True, sync=False)


def last_seen(name: str) -> str | None:
    """Return the digest in the name, or else the digest that its tag last stood for, or else None."""
    if (version := names.parse(name).version).startswith("sha256:"):
        return version
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest := _path(name).read_text()):
            return digest
    return None


def _path(name: str) -> Path:
    return entries.root() / "tags" / fingerprint(astuple(names.parse(name)))
