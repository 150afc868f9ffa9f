"""Container images: fix a name to a digest, and get its layers as disks."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmsweep.records.errors import InputError
from vmsweep.records.stack import BUNDLED_IMAGE, Image
from vmsweep.vm_images import bundled, cache, jail, layers, progress
from vmsweep.vm_images.sources import oci
from vmsweep.vm_images.sources.archive import Archive


@dataclass(frozen=True)
class Ready:
    config: dict[str, Any]
    layers: list[cache.Entry]
    """Lowest first. Each holds `disk`."""


@contextlib.asynccontextmanager
async def _open(source: str) -> AsyncIterator[oci.Source]:
    if source != BUNDLED_IMAGE:
        raise InputError(f"The image {source} is not available. Use {BUNDLED_IMAGE}.")
    with contextlib.closing(await bundled.layout()) as entry:
        yield Archive(entry.path)


async def resolve(name: str) -> Image:
    async with _open(name) as source:
        return Image(name=name, digest=(await source.manifest()).digest, source=name)


@contextlib.asynccontextmanager
async def prepare(image: Image) -> AsyncIterator[Ready]:
    async with _open(image.source) as source:
        manifest = await source.manifest()
        if manifest.digest != image.digest:
            raise InputError(f"The image {image.name} has changed from {image.digest} to {manifest.digest}.")
        with contextlib.ExitStack() as in_use:
            disks = [
                in_use.enter_context(contextlib.closing(await _layer(image, source, layer)))
                for layer in manifest.layers
            ]
            yield Ready(manifest.config, disks)


async def _layer(image: Image, source: oci.Source, layer: oci.Layer) -> cache.Entry:
    key = layer.diff_id.removeprefix("sha256:")

    async def build(folder: Path) -> dict[str, Any]:
        what = f"layer {key[:12]} of {image.name}"
        with progress.step(f"Making a disk of {what}"):
            await source.fetch(layer, folder / "blob")
            try:
                facts = await layers.convert(folder / "blob", folder)
            except jail.JailError as error:
                raise InputError(f"Cannot make a disk of {what}: {error}") from None
            (folder / "blob").unlink()
        # Layers are shared by this digest, so one image must not be able to pass off another's.
        if facts["diff_id"] != layer.diff_id:
            raise InputError(f"The {what} is corrupt: its contents have the digest {facts['diff_id']}.")
        return {"name": what, "links": facts["links"]}

    return await cache.obtain("layer", key, build)
