"""Get sandboxes ready on this machine ahead of a sweep."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from inspect_ai.util import is_dockerfile

from vmsweep.common import capacity
from vmsweep.compose.stacks import StackReader
from vmsweep.vm_images import guest_system
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import names
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm import image_builder


async def prebuild(
    targets: Sequence[str], reader: StackReader, networked: bool, allow_emulation: bool
) -> dict[str, str]:
    """Build the disks of each image, and the snapshot of each compose file or Dockerfile.

    With no targets, build the default sandbox. Return the images' digests by name.
    """
    files = [target for target in targets if target.endswith((".yaml", ".yml")) or is_dockerfile(Path(target).name)]
    sources = {target: names.from_user(target) for target in targets if target not in files}
    default_stack = reader.read(None, {}, None, networked)
    stacks = [reader.read(file, {}, None, networked) for file in files] if targets else [default_stack]
    reader.substitutes.require_used()

    shared = SharedState(allow_emulation=allow_emulation)
    accelerator = await shared.accelerator()
    system = asyncio.ensure_future(guest_system.system())
    digests = {}
    try:
        for name, source in sources.items():
            image = await pinning.resolve(name, source, chosen=reader.source)
            async with pinning.prepare(
                image, image_builder.make_builder(accelerator, default_stack.vm_size(capacity.cores()))
            ):
                digests[name] = image.digest
        for stack in stacks:
            pinned = await shared.pin(stack)
            async with shared.snapshot(pinned):
                digests |= pinned.digests
        (await system).close()
    finally:
        system.cancel()
        await shared.release()
    return digests
