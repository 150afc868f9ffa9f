"""The bundled container image, built from Debian's packages as an OCI folder.

No two builds have the same digest, so the nodes of a sweep are all given one node's.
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
    """The build with this digest if this node was given it, and otherwise its own."""
    if digest and _given(digest).exists():
        return await adopt(digest, b"")

    async def build(folder: Path) -> dict[str, Any]:
        what = f"Building the image {BUNDLED_IMAGE}"
        with progress.step(what, announce=False):
            await debian.bootstrap(what, PACKAGES, _CUSTOMIZE, folder / "layer.tar")
            await asyncio.to_thread(oci.write_layout, folder, _CONFIG, folder / "layer.tar")
        return {"name": BUNDLED_IMAGE}

    return await cache_store.obtain("bundled", _KEY, build)


async def is_held(digest: str) -> bool:
    own = entries.root() / "bundled" / _KEY
    return _given(digest).exists() or (own.exists() and (await Archive(own).manifest()).digest == digest)


async def packed(digest: str) -> bytes:
    """A zip archive, for `adopt` on another node."""

    def pack(folder: Path) -> bytes:
        with zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in [folder / "index.json", folder / "oci-layout", *folder.glob("blobs/*/*")]:
                archive.write(path, path.relative_to(folder))
        return result.getvalue()

    with contextlib.closing(await layout(digest)) as entry:
        return await asyncio.to_thread(pack, entry.path)


async def adopt(digest: str, archive: bytes) -> cache_store.CacheEntry:
    async def unpack(folder: Path) -> dict[str, Any]:
        try:
            await asyncio.to_thread(zipfile.ZipFile(io.BytesIO(archive)).extractall, folder)
        except zipfile.BadZipFile as error:
            raise InputError(f"The sweep's copy of {BUNDLED_IMAGE} is damaged: {error}.") from None
        if (await Archive(folder).manifest()).digest != digest:
            raise InputError(f"The sweep's copy of {BUNDLED_IMAGE} does not have the digest {digest}.")
        return {"name": f"{BUNDLED_IMAGE}, as another node built it"}

    return await cache_store.obtain("given", _given(digest).name, unpack)


def _given(digest: str) -> Path:
    return entries.root() / "given" / fingerprint(digest)
