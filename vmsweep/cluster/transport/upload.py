"""List files by their contents, and deliver a kit of them to a desk."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vmsweep.cluster.rpc_server import blobs, wire
from vmsweep.cluster.rpc_server.blobs import BlobPiece
from vmsweep.cluster.rpc_server.software import Bundle
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError


@dataclass
class Contents:
    listing: dict[str, tuple[int, str]] = field(default_factory=dict)
    sources: dict[str, Path] = field(default_factory=dict)
    """By digest."""

    def add(self, name: str, path: Path, follow: bool = True) -> None:
        """A folder comes without what is in it."""
        try:
            mode, content = path.stat(follow_symlinks=follow).st_mode, ""
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
                self.sources[content] = path
            elif not stat.S_ISDIR(mode):
                return
        except OSError as error:
            raise InputError(f"Cannot read {path}, to send it to the cluster: {error.strerror}.") from None
        self.listing[name] = mode, content


def digests(kit: Bundle) -> list[str]:
    return sorted(blobs.digests(kit["packages"]) | blobs.digests(kit["files"]))


def deliver(desk: RpcClient, kit: Bundle, source: Callable[[str], Path], python: str | None = None) -> str:
    """Returns the interpreter there that has the kit. `python` is the one to build on, if not the desk's own."""
    batch, size = [], 0
    for digest in desk.call("blobs.missing", digests(kit)):
        for piece in _pieces(digest, source(digest)):
            batch.append(piece)
            size += len(piece[2]) + 100
            if size >= wire.BATCH_BYTES:
                desk.call("blobs.put", batch)
                batch, size = [], 0
    desk.call("blobs.put", batch)
    return str(desk.call("software.install", kit, python))


def _pieces(digest: str, path: Path) -> Iterator[BlobPiece]:
    with path.open("rb") as file:
        is_last = False
        while not is_last:
            offset = file.tell()
            data = file.read(wire.BATCH_BYTES)
            is_last = len(data) < wire.BATCH_BYTES
            yield BlobPiece(digest, offset, data, is_last)
