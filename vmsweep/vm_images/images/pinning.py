"""Container images: fix a name to a digest, and get its layers as disks."""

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
ALLOWANCE_SECONDS = 45  # enough for a credential helper that hangs to be given up

Builder = Callable[[Image, Path], Awaitable[oci.ImageManifest]]
"""Builds a Dockerfile, in a VM. It leaves each new layer in the folder, named as its `blob`."""


@dataclass(frozen=True)
class Ready:
    config: dict[str, Any]
    layers: list[cache_store.CacheEntry]
    """Lowest first. Each holds `disk`."""


async def resolve(
    name: str,
    source: str,
    bundled_digest: str | None = None,
    chosen: ImageSource | None = None,
    limited: dict[str, PullLimit] | None = None,
) -> Image:
    """Fix an image to its digest. As in Docker, a plain name is the local daemon's image if it has one.

    `limited` collects the registries that are at their pull limits, by host, so that each is asked only once.
    """
    if names.is_bundled(source):
        source = BUNDLED_IMAGE
    elif not source.startswith(names.ARCHIVE):
        chosen, limited = chosen or ImageSource(), {} if limited is None else limited
        if local := await _in_daemon(name, source, chosen):
            return local
        if source.startswith(names.DAEMON):
            raise InputError(f"The local Docker daemon is not running, or has no image {source[len(names.DAEMON) :]}.")
        if rebuilt := _rebuilt(name, source, chosen):
            try:
                return await _in_registry(name, rebuilt, None, limited)
            except ImageMissing as error:
                if chosen.is_chosen:
                    raise ImageMissing(
                        f"Epoch AI has no build of {name}, or ghcr.io refuses to show {rebuilt}. To use the official "
                        f"image for this sample, give --image {name}={names.REGISTRY}{name}"
                    ) from error
                tell_once(f"Epoch AI has no build of {name}, so the official image is used.")
        return await _in_registry(name, source.removeprefix(names.REGISTRY), chosen.mirror, limited)
    async with _open(source, bundled_digest) as opened:
        return Image(name=name, digest=(await opened.manifest()).digest, source=source)


async def guess(name: str, source: str, chosen: ImageSource) -> Image | None:
    """Foresee which registry's image `resolve` would give, without asking any. Return None if it would need none.

    The digest is the one that this node saw last, and is empty if it has seen none.
    """
    if names.is_bundled(source) or source.startswith((names.ARCHIVE, names.DAEMON)):
        return None
    if await _in_daemon(name, source, chosen):
        return None
    plain = _rebuilt(name, source, chosen) or source.removeprefix(names.REGISTRY)
    if digest := tags.last_seen(plain):
        return _pinned(name, plain, digest, chosen.mirror)
    return Image(name=name, digest="", source=f"{names.REGISTRY}{plain}")


def _rebuilt(name: str, source: str, chosen: ImageSource) -> str | None:
    """Return the name of Epoch AI's build, if that is to be used. A substitute from the user comes before it."""
    return epochs_build(name) if chosen.swe == "epoch" and source == name else None


async def _in_daemon(name: str, source: str, chosen: ImageSource) -> Image | None:
    plain = source.removeprefix(names.DAEMON).removeprefix(names.REGISTRY)
    names.parse(plain)
    plain = _rebuilt(name, source, chosen) or plain
    if not source.startswith(names.REGISTRY) and (local := await daemon.look_up(plain)):
        return Image(name=name, digest=local["Id"], source=f"{names.DAEMON}{local['Id']}")
    return None


async def _in_registry(name: str, plain: str, mirror: str | None, limited: dict[str, PullLimit]) -> Image:
    """Ask what the tag stands for. At the pull limit, settle for the image that this node has under that tag."""
    asked = names.through(plain, mirror)
    host = names.parse(asked).host
    if host not in limited:
        try:
            async with _http() as client:
                digest = await Registry(asked, client).digest()
        except PullLimit as limit:
            limited[host] = limit
        else:
            tags.remember(plain, digest)
            return _pinned(name, plain, digest, mirror)
    if last := tags.last_seen(plain):
        image = _pinned(name, plain, last, mirror)
        if "@" in plain:
            return image
        if is_cached(image):
            tell_once(f"{host} is at its pull limit, so cached images are used without a check of their tags.")
            return image
    raise limited[host]


def _pinned(name: str, plain: str, digest: str, mirror: str | None) -> Image:
    return Image(name=name, digest=digest, source=f"{names.REGISTRY}{plain.partition('@')[0]}@{digest}", mirror=mirror)


def _http() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=httpx.Timeout(120, connect=20))


@contextlib.asynccontextmanager
async def _open(source: str, digest: str | None, mirror: str | None = None) -> AsyncIterator[oci.LayerSource]:
    if source == BUNDLED_IMAGE:
        with contextlib.closing(await bundled.layout(digest)) as entry:
            yield Archive(entry.path)
    elif source.startswith(names.ARCHIVE):
        yield Archive(Path(source.removeprefix(names.ARCHIVE)))
    elif source.startswith(names.DAEMON):
        with contextlib.closing(daemon.Daemon(source.removeprefix(names.DAEMON))) as local:
            yield local
    else:
        async with _http() as client:
            yield Registry(names.through(source.removeprefix(names.REGISTRY), mirror), client)


def _key(image: Image) -> str:
    if image.build:
        # The build ran on its bases' disks, so a fault in converting them can be in the layers that it made.
        return fingerprint([image.digest, image.source, layers.VERSION])
    return fingerprint([image.digest, image.source])


def is_cached(image: Image) -> bool:
    """Some of its layers may have been evicted since."""
    return (entries.root() / "image" / _key(image)).exists()


async def shared_keys() -> set[str]:
    """List the images that the cluster's shared cache holds, for `pull_needed`."""
    return await bucket_cache.keys("image")


def pull_needed(image: Image, mirror: str | None, in_shared_cache: Collection[str]) -> str | None:
    """Return the name that a registry must be asked for, if using the image on this node would count as a pull.

    Only a manifest counts, so layers that have been evicted since do not matter.
    """
    if not image.is_from_registry or is_cached(image) or _key(image) in in_shared_cache:
        return None
    return names.through(image.source.removeprefix(names.REGISTRY), mirror)


async def allowance(name: str) -> PullAllowance | None:
    """Ask the image's registry how many pulls are left. Return None if it does not answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ALLOWANCE_SECONDS), _http() as client:
            return await Registry(name, client).allowance()
    return None


async def fetch(image: Image) -> None:
    """Make the disks that need no VM: of the image or, if it is a build, of those that it starts from."""
    for each in image.bases.values() if image.build else [image]:
        with contextlib.suppress(PullLimit):  # the first job that needs the image meets the limit, and waits
            async with prepare(each, None):
                pass


@contextlib.asynccontextmanager
async def prepare(image: Image, builder: Builder | None) -> AsyncIterator[Ready]:
    """The image's disks. Its source is asked only for what this node lacks."""
    async with contextlib.AsyncExitStack() as in_use:
        for base in image.bases.values():
            await in_use.enter_async_context(prepare(base, builder))
        source = None
        if not image.build:
            source = await in_use.enter_async_context(_open(image.source, image.digest, image.mirror))

        async def describe(folder: Path) -> dict[str, Any]:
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

        entry = in_use.enter_context(contextlib.closing(await cache_store.obtain("image", _key(image), describe)))
        manifest = oci.ImageManifest.model_validate_json((entry.path / "manifest.json").read_bytes())

        async def copy_built(layer: oci.Layer, target: Path) -> None:
            await asyncio.to_thread(shutil.copyfile, entry.path / layer.blob, target)

        turns = asyncio.Semaphore(LAYERS_AT_ONCE)

        async def one(layer: oci.Layer) -> cache_store.CacheEntry:
            async with turns:
                disk = await _disk(image, layer, source.fetch if source else copy_built)
                return in_use.enter_context(contextlib.closing(disk))

        try:
            async with asyncio.TaskGroup() as group:
                disks = [group.create_task(one(layer)) for layer in manifest.layers]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        yield Ready(manifest.config, [disk.result() for disk in disks])


async def _disk(
    image: Image, layer: oci.Layer, fetch: Callable[[oci.Layer, Path], Awaitable[None]]
) -> cache_store.CacheEntry:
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
        # Layers are shared by this digest, so one image must not be able to pass off another's.
        if facts["diff_id"] != layer.diff_id:
            raise InputError(f"The {what} is corrupt: its contents have the digest {facts['diff_id']}.")
        return {"name": what, "key": key, "links": facts["links"]}

    return await cache_store.obtain("layer", f"{key}-{layers.VERSION}", build)
