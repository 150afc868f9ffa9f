"""Build a Dockerfile inside a VM. Its commands, and the layers that they produce, are as untrusted as an episode."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import zstandard

from vmsweep.common.errors import InputError
from vmsweep.contracts.network_policy import NarrowedPolicy, NetworkPolicy
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.records.sandbox.stack import AcceleratorName, Image
from vmsweep.records.sandbox.vm_limits import VmSize
from vmsweep.vm_images import progress
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import names, oci
from vmsweep.workers.vm import network_filter, snapshots, task_disks
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import BuildReply, GuestReply

BUILD_SECONDS = 4 * 3600
CHUNK_BYTES = 8 << 20
CHUNK_SECONDS = 300
MAX_LISTED_CONNECTIONS = 10


def make_builder(accelerator: AcceleratorName, size: VmSize) -> pinning.Builder:
    """Return a function that builds an image in a VM of this size, and writes its new layers into a folder."""

    async def build(image: Image, folder: Path) -> oci.ImageManifest:
        assert image.build is not None
        connections: list[NetworkAttempt] = []
        async with (
            snapshots.base_guest(accelerator, size) as base_guest,
            task_disks.attach(image.bases, image.build.context, build) as disks,
            snapshots.from_base(base_guest, replace(base_guest.hardware, task_disks=disks.paths)) as (vm, _),
        ):
            base_layers = {entry.about["key"] for entry in disks.entries if "key" in entry.about}
            with progress.step(f"Building {image.name} from its Dockerfile"):
                try:
                    await disks.register(vm)
                    async with network_filter.filtering(
                        vm, NarrowedPolicy(NetworkPolicy.parse(image.build.network)), connections
                    ):
                        return await _build(vm, image, base_layers, folder, size)
                except (GuestRefused, GuestFailed) as error:
                    advice = _network_advice(connections)
                    raise InputError(f"The Dockerfile did not build:\n{error}{advice}") from None

    return build


def _network_advice(connections: list[NetworkAttempt]) -> str:
    """Return lines that list a build's failed connections, or an empty text if none failed."""
    failed = sorted({f"\n{each.host}:{each.port}: {each.problem}" for each in connections if each.problem})
    if not failed:
        return ""
    return f"\nThese connections failed (see --build-network):{''.join(failed[:MAX_LISTED_CONNECTIONS])}"


async def _build(vm: Vm, image: Image, base_layers: set[str], folder: Path, size: VmSize) -> oci.ImageManifest:
    """Run the build in the guest, and copy each new layer into `folder`, named by its SHA-256."""
    assert image.build is not None
    built, config = await vm.ask(
        "build",
        BuildReply,
        image.build.dockerfile.encode(),
        seconds=BUILD_SECONDS,
        max_payload=oci.MAX_JSON_BYTES,
        args=image.build.args,
        target=image.build.target,
        networked=image.build.network != "none",
        bases={_short_name(name): task_disks.guest_name(base) for name, base in image.bases.items()},
    )
    if len(built.layers) > oci.MAX_LAYERS or not base_layers.issuperset(filter(None, built.layers)):
        raise GuestFailed(f"it has more than {oci.MAX_LAYERS} layers, or one that it was not given")
    bytes_left = size.disk_gib << 30
    keys = []
    for number, key in enumerate(built.layers):
        if key is None:
            digest = hashlib.sha256()
            with zstandard.open(folder / "layer", "wb") as file:
                while chunk := await _read_chunk(vm, number):
                    # A short chunk counts as a full one, so that a guest cannot send tiny chunks for ever.
                    bytes_left -= CHUNK_BYTES
                    if bytes_left < 0:
                        raise GuestFailed("its layers are larger than its disk")
                    digest.update(chunk)
                    file.write(chunk)
            key = digest.hexdigest()
            (folder / "layer").rename(folder / key)
        keys.append(key)
    try:
        described = dict(json.loads(config)) | {"rootfs": {"diff_ids": [f"sha256:{key}" for key in keys]}}
    except (ValueError, TypeError, RecursionError):
        raise GuestFailed("its config is not a JSON object") from None
    return oci.assemble(image.name, image.digest, json.dumps(described).encode(), keys)


async def _read_chunk(vm: Vm, layer: int) -> bytes:
    """Read the next chunk of a built layer. An empty chunk marks the layer's end."""
    _, chunk = await vm.ask(
        "export", GuestReply, seconds=CHUNK_SECONDS, max_payload=CHUNK_BYTES, layer=layer, size=CHUNK_BYTES
    )
    return chunk


def _short_name(name: str) -> str:
    """Return the short form of an image's name, by which BuildKit looks up a `FROM` line."""
    return name.removeprefix(f"{names.HUB}/").removeprefix("library/").removesuffix(":latest")
