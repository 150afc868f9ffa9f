"""Store the contents of files on a node under their SHA-256 digests, so that each is sent only once."""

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
"""A listing maps each relative path to its mode, and to the digest of a file or the target of a link."""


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
    """Return the digests that are not stored, and mark the stored ones as recently used."""
    lacking = []
    root = folder()
    for digest in wanted:
        try:
            os.utime(root / digest)
        except FileNotFoundError:
            lacking.append(digest)
    return lacking


def put(pieces: Sequence[BlobPiece]) -> None:
    """Store pieces of files. A file counts as stored once its last piece has arrived and its digest is right."""
    root = folder()
    for digest, offset, data, is_last in pieces:
        draft = root / f".{digest}.{os.getpid()}"
        with draft.open("ab" if offset else "wb") as file:
            file.write(data)
        if is_last:
            with draft.open("rb") as whole:
                if hashlib.file_digest(whole, "sha256").hexdigest() != digest:
                    raise RpcRefused("A file changed while it was being sent. Run the command again.")
            draft.replace(root / digest)


def lay_out(listing: BlobListing, target: Path) -> None:
    """Create the files, links and folders of a listing below `target`."""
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
    for name, (mode, _) in listing.items():  # Folders get their modes last, since one may be read-only.
        if stat.S_ISDIR(mode):
            (target / name).chmod(stat.S_IMODE(mode))


def prune() -> None:
    """Delete the blobs that have not been used for a long time."""
    for path in folder().iterdir():
        if path.stat().st_mtime < time.time() - node_paths.KEEP_SECONDS:
            path.unlink()
