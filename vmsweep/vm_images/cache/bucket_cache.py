"""Share cache entries through the bucket that VMSWEEP_SHARED_CACHE names, so that a new node builds nothing."""

import asyncio
import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from vmsweep.common.aws import s3
from vmsweep.common.errors import Unavailable
from vmsweep.vm_images import progress
from vmsweep.vm_images.cache.entries import METADATA_FILE

# Snapshots are not shared, because each suits only one model of processor. Neither are entries that are quick to make.
SHARED_KINDS = ("system", "bundled", "image", "layer")


def _entry_prefix(kind: str, key: str) -> s3.S3Prefix | None:
    """Return where the bucket keeps an entry, or None if there is no bucket or this kind of entry is not shared."""
    url = os.environ.get("VMSWEEP_SHARED_CACHE")
    return s3.S3Prefix(f"{url.rstrip('/')}/{kind}/{key}") if url and kind in SHARED_KINDS else None


async def keys(kind: str) -> set[str]:
    """List the keys of the complete entries of one kind. A bucket that cannot be read counts as empty."""
    if url := os.environ.get("VMSWEEP_SHARED_CACHE"):
        prefix = s3.S3Prefix(f"{url.rstrip('/')}/{kind}")
        with contextlib.suppress(Unavailable), s3.explain_errors(f"read {prefix.url}"):
            listed = (name.partition("/") for name in await asyncio.to_thread(prefix.sizes))
            return {key for key, _, rest in listed if rest == METADATA_FILE}
    return set()


async def download(kind: str, key: str, folder: Path) -> dict[str, Any] | None:
    """Fill the empty folder from the bucket, and return the entry's facts. Return None if it has to be built."""
    if not (prefix := _entry_prefix(kind, key)):
        return None
    try:
        with s3.explain_errors(f"read {prefix.url}"):
            return await asyncio.to_thread(_download, prefix, folder)
    except Unavailable as error:
        progress.report(f"{error} It is built here instead.")
        shutil.rmtree(folder)
        folder.mkdir()
        return None


def _download(prefix: s3.S3Prefix, folder: Path) -> dict[str, Any] | None:
    if not (found := prefix.get(METADATA_FILE)):
        return None
    stored = json.loads(found[0])
    for name in stored["files"]:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise Unavailable(f"{prefix.url} names a file outside its own folder.")
        prefix.download(f"{stored['build']}/{name}", folder / name)
    return dict(stored["about"])


async def upload(kind: str, key: str, entry: Path) -> None:
    """Offer an entry to the other nodes. A failure is only reported, since they can build their own."""
    if not (prefix := _entry_prefix(kind, key)):
        return
    try:
        with s3.explain_errors(f"write to {prefix.url}"):
            await asyncio.to_thread(_upload, prefix, entry)
    except Unavailable as error:
        progress.report(f"{error} Other nodes will build their own.")


def _upload(prefix: s3.S3Prefix, entry: Path) -> None:
    """Upload the files under the build's own id, and the metadata last. The first build to be complete wins."""
    stored = json.loads((entry / METADATA_FILE).read_bytes())
    files = [
        str(path.relative_to(entry)) for path in entry.rglob("*") if path.is_file() and path != entry / METADATA_FILE
    ]
    if not prefix.get(METADATA_FILE):
        for name in files:
            prefix.upload(f"{stored['build']}/{name}", entry / name)
        prefix.swap(METADATA_FILE, json.dumps(stored | {"files": files}).encode(), None)
