"""Where vmsweep keeps what outlives a sweep."""

import os
from pathlib import Path

import platformdirs

from vmsweep.common.errors import InputError

ROOT_VARIABLE = "_VMSWEEP_ROOT"
"""On a cluster, the folder that stands for the client's `/`."""
CACHE_LINK = "~cache"


def as_on_client(text: bytes) -> bytes:
    """So that a cell and its rows are the same wherever they run."""
    root = os.environ.get(ROOT_VARIABLE, "").encode()
    return text.replace(root + b"/~/", b"~/").replace(root, b"") if root else text


def on_node(path: str) -> Path:
    """Where a cluster has what lies at this absolute path on the client."""
    return Path(os.environ.get(ROOT_VARIABLE, "") + path)


def clients_cache() -> Path:
    """On a cluster, it has only what the sweep's tasks name."""
    return on_node(f"/{CACHE_LINK}") if os.environ.get(ROOT_VARIABLE) else cache()


def cache() -> Path:
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the cache in {path}: {error.strerror}. Set VMSWEEP_CACHE to a folder.") from None
    return path
