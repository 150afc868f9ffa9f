"""Build vmsweep's bundled container image from Debian's packages, as an OCI folder.

No two builds have the same digest, so one node's build is copied to all the other nodes of a sweep.
"""

import asyncio
import contextlib
import io
import zipfile
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE
from vmsweep.vm_images import debian, progress
from vmsweep.vm_images.cache import cache_store, entries
from vmsweep.vm_images.sources import oci
from vmsweep.vm_images.sources.archive import Archive

PACKAGES = [
    *["python3", "python-is-python3", "python3-pip", "python3-venv"],
    *["git", "bash", "curl", "ca-certificates", "adduser", "procps"],
]
# The container is thrown away, so pip may install into the system's Python.
_CUSTOMIZE = "rm /usr/lib/python3*/EXTERNALLY-MANAGED; mkdir /workspace"
_CONFIG = {
    "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"],
    "Cmd": ["tail", "-f", "/dev/null"],
    "WorkingDir": "/workspace",
}
_KEY = fingerprint([debian.SUITE, PACKAGES, _CUSTOMIZE, _CONFIG])


async def layout(digest: str | None = None) -> cache_store.CacheEntry:
    """Return the OCI folder of the build with this digest if this node has adopted it, or else of its own build."""
    if digest and _adopted_path(digest).exists():
        return await adopt(digest, b"")

    async def build(folder: Path) -> dict[str, Any]:
        what = f"Building the image {BUNDLED_IMAGE}"
        with progress.step(what, announce=False):
            await debian.bootstrap(what, PACKAGES, _CUSTOMIZE, folder / "layer.tar")
            await asyncio.to_thread(oci.write_layout, folder, _CONFIG, folder / "layer.tar")
        return {"name": BUNDLED_IMAGE}

    return await cache_store.obtain("bundled", _KEY, build)


async def is_held(digest: str) -> bool:
    """Tell whether this node has the build with this digest."""
    own = entries.root() / "bundled" / _KEY
    return _adopted_path(digest).exists() or (own.exists() and (await Archive(own).manifest()).digest == digest)


async def packed(digest: str) -> bytes:
    """Return the image as a zip archive, which another node can pass to `adopt`."""

    def pack(folder: Path) -> bytes:
        result = io.BytesIO()
        with zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in [folder / "index.json", folder / "oci-layout", *folder.glob("blobs/*/*")]:
                archive.write(path, path.relative_to(folder))
        return result.getvalue()

    with contextlib.closing(await layout(digest)) as entry:
        return await asyncio.to_thread(pack, entry.path)


async def adopt(digest: str, archive: bytes) -> cache_store.CacheEntry:
    """Store another node's build of the image, and return its cache entry. `archive` is read only if it is missing."""

    async def unpack(folder: Path) -> dict[str, Any]:
        try:
            await asyncio.to_thread(zipfile.ZipFile(io.BytesIO(archive)).extractall, folder)
        except zipfile.BadZipFile as error:
            raise InputError(f"The sweep's copy of {BUNDLED_IMAGE} is damaged: {error}.") from None
        if (await Archive(folder).manifest()).digest != digest:
            raise InputError(f"The sweep's copy of {BUNDLED_IMAGE} does not have the digest {digest}.")
        return {"name": f"{BUNDLED_IMAGE}, as another node built it"}

    return await cache_store.obtain("given", _adopted_path(digest).name, unpack)


def _adopted_path(digest: str) -> Path:
    return entries.root() / "given" / fingerprint(digest)
