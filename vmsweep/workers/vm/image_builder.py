"""Build a Dockerfile inside a VM. Its commands are as untrusted as an episode's, and so is what comes back."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import zstandard

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.network import NarrowedPolicy, NetworkAttempt, NetworkPolicy
from vmsweep.records.sandbox.sample_record import AcceleratorName
from vmsweep.records.sandbox.stack import Image, VmSize
from vmsweep.vm_images import progress
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import names, oci
from vmsweep.workers.vm import network_filter, snapshots, task_disks
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import Built, GuestReply

BUILD_SECONDS = 4 * 3600
PIECE_BYTES = 8 << 20


def for_size(accelerator: AcceleratorName, size: VmSize) -> pinning.Builder:
    async def build(image: Image, folder: Path) -> oci.ImageManifest:
        assert image.build is not None
        connections: list[NetworkAttempt] = []
        async with (
            snapshots.guest(accelerator, size) as plain,
            task_disks.attach(image.bases, image.build.context, build) as disks,
            snapshots.from_base(plain, replace(plain.hardware, task_disks=disks.paths)) as (vm, _),
        ):
            given = {entry.about["key"] for entry in disks.entries if "key" in entry.about}
            with progress.step(f"Building {image.name} from its Dockerfile"):
                try:
                    await disks.register(vm)
                    async with network_filter.filtering(
                        vm, NarrowedPolicy(NetworkPolicy.parse(image.build.network)), connections
                    ):
                        return await _build(vm, image, given, folder, size)
                except (GuestRefused, GuestFailed) as error:
                    failed = {f"\n{c.host}:{c.port}: {c.problem}" for c in connections if c.problem}
                    advice = f"\nThese connections failed (see --build-network):{''.join(sorted(failed)[:10])}"
                    raise InputError(f"The Dockerfile did not build:\n{error}{advice * bool(failed)}") from None

    return build


async def _build(vm: Vm, image: Image, given: set[str], folder: Path, size: VmSize) -> oci.ImageManifest:
    assert image.build is not None
    built, config = await vm.ask(
        "build",
        Built,
        image.build.dockerfile.encode(),
        seconds=BUILD_SECONDS,
        max_payload=oci.MAX_JSON_BYTES,
        args=image.build.args,
        target=image.build.target,
        networked=image.build.network != "none",
        bases={_as_buildkit_names(name): task_disks.guest_name(base) for name, base in image.bases.items()},
    )
    if len(built.layers) > oci.MAX_LAYERS or not given.issuperset(filter(None, built.layers)):
        raise GuestFailed(f"it has more than {oci.MAX_LAYERS} layers, or one that it was not given")
    room = size.disk_gib << 30
    keys = []
    for number, key in enumerate(built.layers):
        if key is None:
            digest = hashlib.sha256()
            with zstandard.open(folder / "layer", "wb") as file:
                while piece := await _piece(vm, number):
                    # Counted as whole pieces, so that a guest cannot dribble them for ever.
                    if (room := room - PIECE_BYTES) < 0:
                        raise GuestFailed("its layers are larger than its disk")
                    digest.update(piece)
                    file.write(piece)
            (folder / "layer").rename(folder / (key := digest.hexdigest()))
        keys.append(key)
    try:
        described = dict(json.loads(config)) | {"rootfs": {"diff_ids": [f"sha256:{key}" for key in keys]}}
    except (ValueError, TypeError, RecursionError):
        raise GuestFailed("its config is not a JSON object") from None
    return oci.assemble(image.name, image.digest, json.dumps(described).encode(), keys)


async def _piece(vm: Vm, layer: int) -> bytes:
    return (await vm.ask("export", GuestReply, seconds=300, max_payload=PIECE_BYTES, layer=layer, size=PIECE_BYTES))[1]


def _as_buildkit_names(name: str) -> str:
    """BuildKit looks a `FROM` up by its short form."""
    return name.removeprefix(f"{names.HUB}/").removeprefix("library/").removesuffix(":latest")
