"""Build the small library that QEMU loads first, with which a clone gives its free memory back to the host.

`clone_memory.c` explains what the library does. Each node compiles it once, with the host's C compiler.
"""

import asyncio
import subprocess
from pathlib import Path
from typing import Any

from vmsweep.common.errors import MachineFault
from vmsweep.common.hashing import fingerprint
from vmsweep.vm_images.cache import cache_store

LIBRARY = "clone_memory.so"
_SOURCE = Path(__file__).with_name("clone_memory.c")


async def library() -> cache_store.CacheEntry:
    """Return the cache entry that holds the file `LIBRARY`."""

    async def build(folder: Path) -> dict[str, Any]:
        command = ["gcc", "-O2", "-Wall", "-shared", "-fPIC", "-o", str(folder / LIBRARY), str(_SOURCE)]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        if done.returncode:
            raise MachineFault(f"{_SOURCE.name} did not compile. Is the package libc6-dev installed?\n{done.stderr}")
        return {"name": "library for QEMU"}

    return await cache_store.obtain("preload", fingerprint(_SOURCE.read_text()), build)
