"""Files' contents, by their SHA-256, so that each is sent once."""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import node_paths
from .wire import RpcRefused

BlobListing = Mapping[str, tuple[int, str]]
"""By relative path: its mode, and a file's digest or a link's target."""


class BlobPiece(NamedTuple):
    """A part of a file that is small enough to send in one call."""

    digest: str
    offset: int
    data: bytes
    is_last: bool


def folder() -> Path:
    return node_paths.kept("blobs")


def digests(listing: BlobListing) -> set[str]:
    return {content for mode, content in listing.values() if stat.S_ISREG(mode)}


def missing(wanted: Sequence[str]) -> list[str]:
    lacking, root = [], folder()
    for digest in wanted:
        try:
            os.utime(root / digest)
        except FileNotFoundError:
            lacking.append(digest)
    return lacking


def put(pieces: Sequence[BlobPiece]) -> None:
    """Each has a digest, an offset, the data, and whether it is the last."""
    root = folder()
    for digest, offset, data, last in pieces:
        draft = root / f".{digest}.{os.getpid()}"
        with draft.open("ab" if offset else "wb") as file:
            file.write(data)
        if last:
            with draft.open("rb") as whole:
                if hashlib.file_digest(whole, "sha256").hexdigest() != digest:
                    raise RpcRefused("A file changed while it was being sent. Run the command again.")
            draft.replace(root / digest)


def lay_out(listing: BlobListing, target: Path) -> None:
    root = folder()
    for name, (mode, content) in sorted(listing.items()):
        path = target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(mode):
            path.symlink_to(content)
            continue
        if stat.S_ISDIR(mode):
            path.mkdir(exist_ok=True)
        else:
            shutil.copyfile(root / content, path)
            path.chmod(stat.S_IMODE(mode))
    for name, (mode, _) in listing.items():  # last, since a folder may be read-only
        if stat.S_ISDIR(mode):
            (target / name).chmod(stat.S_IMODE(mode))


def prune() -> None:
    for path in folder().iterdir():
        if path.stat().st_mtime < time.time() - 30 * node_paths.DAY:
            path.unlink()
