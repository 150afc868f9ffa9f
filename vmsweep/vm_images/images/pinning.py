"""Pin a container image's name to a digest, and prepare the image's layers as disks.

A sweep calls `resolve` once for each image, so that every episode gets the same image even if its tag moves. A worker
then calls `prepare` to get the disks.
"""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.records.sandbox.image_source import ImageSource, epochs_build
from vmsweep.records.sandbox.pull_limits import PullAllowance, PullLimit
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE, Image
from vmsweep.vm_images import jail, progress
from vmsweep.vm_images.cache import bucket_cache, cache_store, entries
from vmsweep.vm_images.images import bundled, layers
from vmsweep.vm_images.sources import daemon, names, oci, tags
from vmsweep.vm_images.sources.archive import Archive
from vmsweep.vm_images.sources.registry import ImageMissing, Registry, tell_once

LAYERS_AT_ONCE = 4
ALLOWANCE_SECONDS = 45  # This is longer than the wait for a credential helper that hangs.

Builder = Callable[[Image, Path], Awaitable[oci.ImageManifest]]
"""A builder builds a Dockerfile in a VM. It leaves each new layer in the folder, under the name in its `blob`."""


@dataclass(frozen=True)
class PreparedImage:
    """This holds an image's config and the disks of its layers."""

    config: dict[str, Any]
    layers: list[cache_store.CacheEntry]
    """The layers are listed lowest first, and each entry holds a file named `disk`."""


async def resolve(
    name: str,
    source: str,
    bundled_digest: str | None = None,
    chosen: ImageSource | None = None,
    limited: dict[str, PullLimit] | None = None,
) -> Image:
    """Pin an image to its digest. As in Docker, a plain name means the local daemon's image if it has one.

    `name` is the name that the task uses, and `source` is that name or the user's substitute for it. `chosen` holds the
    user's `--image-source`. `limited` collects the registries that are at their pull limits, by host, so that each is
    asked only once.
    """
    if names.is_bundled(source):
        source = BUNDLED_IMAGE
    elif not source.startswith(names.ARCHIVE):
        return await _in_daemon_or_registry(name, source, chosen or ImageSource(), {} if limited is None else limited)
    async with _open_source(source, bundled_digest) as opened:
        return Image(name=name, digest=(await opened.manifest()).digest, source=source)


async def _in_daemon_or_registry(name: str, source: str, chosen: ImageSource, limited: dict[str, PullLimit]) -> Image:
    """Pin the local daemon's image if there is one, then Epoch AI's build if that applies, then the named image."""
    if local := await _in_daemon(name, source, chosen):
        return local
    if source.startswith(names.DAEMON):
        raise InputError(f"The local Docker daemon is not running, or has no image {source[len(names.DAEMON) :]}.")
    if epoch_name := _epoch_name(name, source, chosen):
        try:
            return await _in_registry(name, epoch_name, mirror=None, limited=limited)
        except ImageMissing as error:
            if chosen.is_chosen:
                raise ImageMissing(
                    f"Epoch AI has no build of {name}, or ghcr.io refuses to show {epoch_name}. To use the official "
                    f"image for this sample, give --image {name}={names.REGISTRY}{name}"
                ) from error
            tell_once(f"Epoch AI has no build of {name}, so the official image is used.")
    return await _in_registry(name, source.removeprefix(names.REGISTRY), mirror=chosen.mirror, limited=limited)


async def guess(name: str, source: str, chosen: ImageSource) -> Image | None:
    """Predict the image that `resolve` would give, without asking a registry. Return None if it needs no registry.

    The digest is the one that this node saw last, and is empty if it has seen none.
    """
    if names.is_bundled(source) or source.startswith((names.ARCHIVE, names.DAEMON)):
        return None
    if await _in_daemon(name, source, chosen):
        return None
    reference = _epoch_name(name, source, chosen) or source.removeprefix(names.REGISTRY)
    if digest := tags.last_seen(reference):
        return _pinned(name, reference, digest, chosen.mirror)
    return Image(name=name, digest="", source=f"{names.REGISTRY}{reference}")


def _epoch_name(name: str, source: str, chosen: ImageSource) -> str | None:
    """Return the name of Epoch AI's build if that is to be used. A substitute from the user takes precedence."""
    return epochs_build(name) if chosen.swe == "epoch" and source == name else None


async def _in_daemon(name: str, source: str, chosen: ImageSource) -> Image | None:
    reference = source.removeprefix(names.DAEMON).removeprefix(names.REGISTRY)
    names.parse(reference)  # This refuses a malformed name.
    reference = _epoch_name(name, source, chosen) or reference
    if not source.startswith(names.REGISTRY) and (local := await daemon.look_up(reference)):
        return Image(name=name, digest=local["Id"], source=f"{names.DAEMON}{local['Id']}")
    return None


async def _in_registry(name: str, reference: str, mirror: str | None, limited: dict[str, PullLimit]) -> Image:
    """Ask the registry what the tag stands for. At its pull limit, use the image that this node has under that tag."""
    asked = names.via_mirror(reference, mirror)
    host = names.parse(asked).host
    if host not in limited:
        try:
            async with _http_client() as client:
                digest = await Registry(asked, client).digest()
        except PullLimit as limit:
            limited[host] = limit
        else:
            tags.remember(reference, digest)
            return _pinned(name, reference, digest, mirror)
    if last := tags.last_seen(reference):
        image = _pinned(name, reference, last, mirror)
        if "@" in reference:
            return image
        if is_cached(image):
            tell_once(f"{host} is at its pull limit, so cached images are used without a check of their tags.")
            return image
    raise limited[host]


def _pinned(name: str, reference: str, digest: str, mirror: str | None) -> Image:
    return Image(
        name=name, digest=digest, source=f"{names.REGISTRY}{reference.partition('@')[0]}@{digest}", mirror=mirror
    )


def _http_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=httpx.Timeout(120, connect=20))


@contextlib.asynccontextmanager
async def _open_source(source: str, digest: str | None, mirror: str | None = None) -> AsyncIterator[oci.LayerSource]:
    if source == BUNDLED_IMAGE:
        with contextlib.closing(await bundled.layout(digest)) as entry:
            yield Archive(entry.path)
    elif source.startswith(names.ARCHIVE):
        yield Archive(Path(source.removeprefix(names.ARCHIVE)))
    elif source.startswith(names.DAEMON):
        with contextlib.closing(daemon.Daemon(source.removeprefix(names.DAEMON))) as local:
            yield local
    else:
        async with _http_client() as client:
            yield Registry(names.via_mirror(source.removeprefix(names.REGISTRY), mirror), client)


def _cache_key(image: Image) -> str:
    if image.build:
        # The build ran on its bases' disks, so a fault in converting them can be in the layers that it made.
        return fingerprint([image.digest, image.source, layers.VERSION])
    return fingerprint([image.digest, image.source])


def is_cached(image: Image) -> bool:
    """Tell whether this node has the image's manifest. Some of its layers may have been evicted."""
    return (entries.root() / "image" / _cache_key(image)).exists()


async def shared_cache_keys() -> set[str]:
    """List the images that the cluster's shared cache holds, for `pull_needed`."""
    return await bucket_cache.keys("image")


def pull_needed(image: Image, mirror: str | None, in_shared_cache: Collection[str]) -> str | None:
    """Return the name that a registry must be asked for, if using the image on this node would count as a pull.

    Only a manifest counts, so layers that have been evicted since do not matter.
    """
    if not image.is_from_registry or is_cached(image) or _cache_key(image) in in_shared_cache:
        return None
    return names.via_mirror(image.source.removeprefix(names.REGISTRY), mirror)


async def allowance(name: str) -> PullAllowance | None:
    """Ask the image's registry how many pulls are left. Return None if it does not answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ALLOWANCE_SECONDS), _http_client() as client:
            return await Registry(name, client).allowance()
    return None


async def fetch(image: Image) -> None:
    """Make the disks that need no VM. For an image that is built from a Dockerfile, those are its bases' disks."""
    images = list(image.bases.values()) if image.build else [image]
    for each in images:
        with contextlib.suppress(PullLimit):  # The first job that needs the image will meet the limit, and wait.
            async with prepare(each, None):
                pass


@contextlib.asynccontextmanager
async def prepare(image: Image, builder: Builder | None) -> AsyncIterator[PreparedImage]:
    """Yield the image's disks, which stay in the cache during the block. Only what this node lacks is fetched."""
    async with contextlib.AsyncExitStack() as in_use:
        for base in image.bases.values():
            await in_use.enter_async_context(prepare(base, builder))
        source = None
        if not image.build:
            source = await in_use.enter_async_context(_open_source(image.source, image.digest, image.mirror))

        async def store_manifest(folder: Path) -> dict[str, Any]:
            if source:
                manifest = await source.manifest()
            else:
                assert builder
                manifest = await builder(image, folder)
            if manifest.digest != image.digest:
                raise InputError(
                    f"The image {image.name} has changed from {image.digest} to {manifest.digest}. "
                    f"`vmsweep score` and `vmsweep shell` accept that with --image {image.name}={image.name}."
                )
            (folder / "manifest.json").write_text(manifest.model_dump_json())
            return {"name": image.name}

        entry = await cache_store.obtain("image", _cache_key(image), store_manifest)
        in_use.enter_context(contextlib.closing(entry))
        manifest = oci.ImageManifest.model_validate_json((entry.path / "manifest.json").read_bytes())

        async def copy_built(layer: oci.Layer, target: Path) -> None:
            await asyncio.to_thread(shutil.copyfile, entry.path / layer.blob, target)

        semaphore = asyncio.Semaphore(LAYERS_AT_ONCE)

        async def hold_disk(layer: oci.Layer) -> cache_store.CacheEntry:
            async with semaphore:
                disk = await _layer_disk(image, layer, source.fetch if source else copy_built)
                return in_use.enter_context(contextlib.closing(disk))

        try:
            async with asyncio.TaskGroup() as group:
                disks = [group.create_task(hold_disk(layer)) for layer in manifest.layers]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        yield PreparedImage(manifest.config, [disk.result() for disk in disks])


async def _layer_disk(
    image: Image, layer: oci.Layer, fetch: Callable[[oci.Layer, Path], Awaitable[None]]
) -> cache_store.CacheEntry:
    """Return the cache entry of one layer's disk, first fetching, converting and checking the layer if needed."""
    key = layer.diff_id.removeprefix("sha256:")

    async def build(folder: Path) -> dict[str, Any]:
        what = f"layer {key[:12]} of {image.name}"
        with progress.step(f"Making a disk of {what}"):
            await fetch(layer, folder / "blob")
            try:
                facts = await layers.convert(folder / "blob", folder)
            except jail.JailError as error:
                raise InputError(f"Cannot make a disk of {what}: {error}") from None
            (folder / "blob").unlink()
        # Layers are shared by this digest, so one image must not be able to forge another image's layer.
        if facts["diff_id"] != layer.diff_id:
            raise InputError(f"The {what} is corrupt: its contents have the digest {facts['diff_id']}.")
        return {"name": what, "key": key, "links": facts["links"]}

    return await cache_store.obtain("layer", f"{key}-{layers.VERSION}", build)
