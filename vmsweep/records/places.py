"""Where vmsweep keeps what outlives a sweep."""

import os
from pathlib import Path

import platformdirs

from vmsweep.records.errors import InputError


def cache() -> Path:
    path = Path(os.environ.get("VMSWEEP_CACHE") or platformdirs.user_cache_dir("vmsweep")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the cache in {path}: {error.strerror}. Set VMSWEEP_CACHE to a folder.") from None
    return path
