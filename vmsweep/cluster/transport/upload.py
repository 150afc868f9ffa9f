"""List files by their contents, and send an RPC server those that it lacks."""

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

_PIECE_OVERHEAD_BYTES = 100


@dataclass
class FileSet:
    """A set of files that are to be sent to a node."""

    listing: dict[str, tuple[int, str]] = field(default_factory=dict)
    """This is the `BlobListing` that the server lays the files out from."""
    sources: dict[str, Path] = field(default_factory=dict)
    """This maps each digest to a file on this machine that has that content."""

    def add(self, name: str, path: Path, follow: bool = True) -> None:
        """List a file, a link or a folder under the relative path `name`. What a folder contains is not added."""
        try:
            mode = path.stat(follow_symlinks=follow).st_mode
            content = ""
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


def digests(bundle: Bundle) -> list[str]:
    return sorted(blobs.digests(bundle["packages"]) | blobs.digests(bundle["files"]))


def deliver(rpc: RpcClient, bundle: Bundle, source: Callable[[str], Path], python: str | None = None) -> str:
    """Send a bundle to a node and install it there. Return the path of the node's interpreter that has it.

    `source` returns the local file for a digest. `python` is the interpreter to build on, and defaults to the server's
    own.
    """
    batch, size = [], 0
    for digest in rpc.call("blobs.missing", digests(bundle)):
        for piece in _pieces(digest, source(digest)):
            batch.append(piece)
            size += len(piece.data) + _PIECE_OVERHEAD_BYTES
            if size >= wire.BATCH_BYTES:
                rpc.call("blobs.put", batch)
                batch, size = [], 0
    rpc.call("blobs.put", batch)
    return str(rpc.call("software.install", bundle, python))


def _pieces(digest: str, path: Path) -> Iterator[BlobPiece]:
    with path.open("rb") as file:
        is_last = False
        while not is_last:
            offset = file.tell()
            data = file.read(wire.BATCH_BYTES)
            is_last = len(data) < wire.BATCH_BYTES
            yield BlobPiece(digest, offset, data, is_last)
