"""Cache entries that nodes share through a bucket, so that a new node builds nothing."""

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
from vmsweep.vm_images.cache.entries import ABOUT

# Not snapshots, which are of one processor, nor what takes a moment to make.
KINDS = ("system", "bundled", "image", "layer")


def _place(kind: str, key: str) -> s3.Prefix | None:
    url = os.environ.get("VMSWEEP_SHARED_CACHE")
    return s3.Prefix(f"{url.rstrip('/')}/{kind}/{key}") if url and kind in KINDS else None


async def keys(kind: str) -> set[str]:
    """List the whole entries of one kind. A bucket that cannot be read counts as empty, as it does for `take`."""
    if url := os.environ.get("VMSWEEP_SHARED_CACHE"):
        place = s3.Prefix(f"{url.rstrip('/')}/{kind}")
        with contextlib.suppress(Unavailable), s3.explained(f"read {place.url}"):
            listed = (name.partition("/") for name in await asyncio.to_thread(place.sizes))
            return {key for key, _, rest in listed if rest == ABOUT}
    return set()


async def take(kind: str, key: str, folder: Path) -> dict[str, Any] | None:
    """Fills the empty folder, and returns the facts about it. None if it has to be built."""
    if not (place := _place(kind, key)):
        return None
    try:
        with s3.explained(f"read {place.url}"):
            return await asyncio.to_thread(_download, place, folder)
    except Unavailable as error:
        progress.report(f"{error} It is built here instead.")
        shutil.rmtree(folder)
        folder.mkdir()
        return None


def _download(place: s3.Prefix, folder: Path) -> dict[str, Any] | None:
    if not (found := place.get(ABOUT)):
        return None
    stored = json.loads(found[0])
    for name in stored["files"]:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise Unavailable(f"{place.url} names a file outside its own folder.")
        place.download(f"{stored['build']}/{name}", folder / name)
    return dict(stored["about"])


async def give(kind: str, key: str, entry: Path) -> None:
    if not (place := _place(kind, key)):
        return
    try:
        with s3.explained(f"write to {place.url}"):
            await asyncio.to_thread(_upload, place, entry)
    except Unavailable as error:
        progress.report(f"{error} Other nodes will build their own.")


def _upload(place: s3.Prefix, entry: Path) -> None:
    """Each build has a place of its own, and the first to be whole is the one that counts."""
    stored = json.loads((entry / ABOUT).read_bytes())
    files = [str(path.relative_to(entry)) for path in entry.rglob("*") if path.is_file() and path != entry / ABOUT]
    if not place.get(ABOUT):
        for name in files:
            place.upload(f"{stored['build']}/{name}", entry / name)
        place.swap(ABOUT, json.dumps(stored | {"files": files}).encode(), None)
