"""Find vmsweep's cache, and translate paths between a cluster's client and its nodes.

A cluster keeps its copies of the client's files below one root folder, at the paths that they have on the client.
Outside a cluster there is no such folder, and paths stay as they are.
"""

import os
from pathlib import Path

import platformdirs

from vmsweep.common.errors import InputError

ROOT_VARIABLE = "_VMSWEEP_ROOT"
"""On a cluster, this variable names the folder that stands for the client's `/`."""
CACHE_LINK = "~cache"
"""In that root folder, a link with this name leads to the copy of the client's cache."""


def as_on_client(text: bytes) -> bytes:
    """Remove the cluster's root folder from the paths in `text`, so that cells and rows are the same everywhere."""
    root = os.environ.get(ROOT_VARIABLE, "").encode()
    return text.replace(root + b"/~/", b"~/").replace(root, b"") if root else text


def on_node(path: str) -> Path:
    """Return the place where this node keeps the file that has this absolute path on the client."""
    return Path(os.environ.get(ROOT_VARIABLE, "") + path)


def clients_cache() -> Path:
    """Return the client's cache folder. A cluster's copy of it holds only what the sweep's tasks name."""
    return on_node(f"/{CACHE_LINK}") if os.environ.get(ROOT_VARIABLE) else cache()


def cache() -> Path:
    """Return this machine's cache folder, and make it if it is missing."""
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the cache in {path}: {error.strerror}. Set VMSWEEP_CACHE to a folder.") from None
    return path
