"""Read an image from a `docker save` archive, an OCI archive or an OCI folder.

Members are only read as streams, so no name in an archive decides where a file is written.
"""

import asyncio
import contextlib
import json
import posixpath
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vmsweep.common.errors import InputError
from vmsweep.vm_images.sources import oci


class Archive:
    """This is the `oci.LayerSource` for an image in a file or a folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def manifest(self) -> oci.ImageManifest:
        name = str(self._path)
        try:
            listing = await asyncio.to_thread(self._read, "manifest.json")
        except InputError:
            index = await asyncio.to_thread(self._read, "index.json")
            return await oci.read_manifest(name, index, self._read_blob)
        try:
            images = json.loads(listing)
            config_name, blobs = images[0]["Config"], images[0]["Layers"]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"The image archive {name} has a malformed manifest.json.") from None
        if len(images) > 1:
            raise InputError(f"The image archive {name} holds {len(images)} images. Save one per archive.")
        config = await asyncio.to_thread(self._read, config_name)
        return oci.assemble(name, oci.digest_of(config), config, blobs)

    async def fetch(self, layer: oci.Layer, target: Path) -> None:
        def copy() -> None:
            with self._open(_member_name(layer.blob)) as source, target.open("wb") as out:
                shutil.copyfileobj(source, out, 1 << 20)

        await asyncio.to_thread(copy)

    async def _read_blob(self, digest: str, _is_manifest: bool) -> bytes:
        return await asyncio.to_thread(self._read, _member_name(digest))

    def _read(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.read(oci.MAX_JSON_BYTES)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        name = posixpath.normpath("/" + name).lstrip("/")
        with contextlib.ExitStack() as opened:
            try:
                if self._path.is_dir():
                    file: IO[bytes] | None = opened.enter_context((self._path / name).open("rb"))
                else:
                    tar = opened.enter_context(tarfile.open(self._path))
                    members = (member for member in tar if posixpath.normpath(member.name) == name)
                    member = next(members, None)
                    file = tar.extractfile(member) if member else None
                if file is None:
                    raise FileNotFoundError(f"it holds no {name}")
            except (OSError, EOFError, tarfile.TarError) as error:
                raise InputError(
                    f"Cannot read an image from {self._path}: {str(error).splitlines()[0]} "
                    "Give an archive from `docker save`, an OCI archive or an OCI folder."
                ) from None
            yield file


def _member_name(blob: str) -> str:
    return "blobs/" + blob.replace(":", "/") if blob.startswith("sha256:") else blob
