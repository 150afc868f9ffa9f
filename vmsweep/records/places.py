"""Where vmsweep keeps what outlives a sweep."""

import os
from pathlib import Path

import platformdirs

from vmsweep.records.errors import InputError

ROOT_VARIABLE = "_VMSWEEP_ROOT"
"""On a cluster, the folder that stands for the client's `/`."""


def as_on_client(text: bytes) -> bytes:
    """So that a cell and its rows are the same wherever they run."""
    root = os.environ.get(ROOT_VARIABLE, "").encode()
    return text.replace(root + b"/~/", b"~/").replace(root, b"") if root else text


def cache() -> Path:
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the cache in {path}: {error.strerror}. Set VMSWEEP_CACHE to a folder.") from None
    return path
