"""Read and write the parts of the OCI image format that every source of images shares."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, Field, ValidationError

from vmsweep.common.errors import InputError

MAX_JSON_BYTES = 8 << 20
MAX_LAYERS = 120  # Docker's own limit is 125.
_MAX_NESTED_INDEXES = 3

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class Layer(BaseModel):
    diff_id: Digest
    """This is the digest of the uncompressed tar archive, so it is the same from every source."""
    blob: str
    """This is the name under which the image's source has the layer."""


class ImageManifest(BaseModel):
    digest: Digest
    config: dict[str, Any]
    layers: list[Layer]


class LayerSource(Protocol):
    """A source gives one image's manifest, and writes any of its layers to a file on demand."""

    async def manifest(self) -> ImageManifest: ...

    async def fetch(self, layer: Layer, target: Path) -> None: ...


class _Descriptor(BaseModel):
    digest: Digest
    platform: dict[str, Any] = {"os": "linux", "architecture": "amd64"}


class _Document(BaseModel):
    """This is either an image's manifest or an index of manifests."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


async def read_manifest(
    name: str,
    document: bytes,
    read: Callable[[str, bool], Awaitable[bytes]],
) -> ImageManifest:
    """Follow a manifest or an index to the x86-64 image, and check the digest of each document on the way.

    `read` fetches a document, given its digest and whether it is a manifest.
    """

    async def checked(digest: str, is_manifest: bool) -> bytes:
        data = await read(digest, is_manifest)
        if digest_of(data) != digest:
            raise InputError(f"The image {name} is corrupt: {digest} has other contents.")
        return data

    try:
        parsed = _Document.model_validate_json(document)
        for _ in range(_MAX_NESTED_INDEXES):
            if parsed.manifests is None:
                break
            fitting = [entry for entry in parsed.manifests if _is_linux_amd64(entry.platform)]
            if not fitting:
                raise InputError(f"The image {name} has no version for linux/amd64, which the VM needs.")
            parsed = _Document.model_validate_json(await checked(fitting[0].digest, is_manifest=True))
    except ValidationError:
        parsed = _Document()
    if parsed.config is None:
        raise InputError(f"The image {name} has no manifest in the OCI format or in Docker's version 2.")
    config = await checked(parsed.config.digest, is_manifest=False)
    return assemble(name, digest_of(document), config, [layer.digest for layer in parsed.layers])


def assemble(name: str, digest: str, config_json: bytes, blobs: list[str]) -> ImageManifest:
    """Pair the layers in an image's config with their blobs. Refuse an image that the VM cannot run."""
    try:
        config = json.loads(config_json)
        pairs = zip(config["rootfs"]["diff_ids"], blobs, strict=True)
        layers = [Layer(diff_id=diff_id, blob=blob) for diff_id, blob in pairs]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"The image {name} is corrupt: its config does not list its layers.") from None
    if not _is_linux_amd64(config):
        found = f"{config.get('os')}/{config.get('architecture')}"
        raise InputError(f"The image {name} is for {found}, and the VM needs linux/amd64.")
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise InputError(f"The image {name} has {len(layers)} layers. It needs from 1 to {MAX_LAYERS}.")
    return ImageManifest(digest=digest, config=config, layers=layers)


def _is_linux_amd64(platform: dict[str, Any]) -> bool:
    return (platform.get("os"), platform.get("architecture")) == ("linux", "amd64")


def write_layout(folder: Path, config: dict[str, Any], layer: Path) -> None:
    """Make `folder` an OCI image of one layer, which is moved into it."""
    blobs = folder / "blobs" / "sha256"
    blobs.mkdir(parents=True)

    def add(path: Path, kind: str) -> dict[str, Any]:
        with path.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()
        size = path.rename(blobs / name).stat().st_size
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{name}", "size": size}

    def add_json(value: dict[str, Any], kind: str) -> dict[str, Any]:
        (blobs / "next").write_text(json.dumps(value))
        return add(blobs / "next", f"{kind}.v1+json")

    tar = add(layer, "layer.v1.tar")
    rootfs = {"type": "layers", "diff_ids": [tar["digest"]]}
    image = add_json({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}, "config")
    manifest = add_json({"schemaVersion": 2, "config": image, "layers": [tar]}, "manifest")
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
