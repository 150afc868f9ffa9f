"""Find out what this node has still to pull for some stacks, and what each registry has left for it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from vmsweep.records.sandbox.image_source import EPOCH_PREFIX, epochs_build
from vmsweep.records.sandbox.pull_limits import PullNeed
from vmsweep.records.sandbox.stack import Image, Stack
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import daemon, names


async def needs(stacks: Mapping[str, Stack], earlier: Mapping[str, Image]) -> list[PullNeed]:
    """Return a need for each registry that has something to give. Asking costs no pull.

    The stacks need not be pinned. `earlier` has images that were pinned before, by name.
    """
    shared = await pinning.shared_keys()
    lacking: dict[str, str | None] = {}
    pulls: dict[str, dict[str, None]] = defaultdict(dict)  # by host, and in the stacks' order
    keys: dict[str, set[str]] = defaultdict(set)
    with_swe_images = set()
    for key, stack in stacks.items():
        for name, image in _pulled(stack, earlier):
            if name not in lacking:
                found = image or await pinning.guess(name, stack.substitutes.get(name, name), stack.source)
                lacking[name] = pinning.pull_needed(found, stack.source.mirror, shared) if found else None
            if pull := lacking[name]:
                host = names.parse(pull).host
                pulls[host][pull] = None
                keys[host].add(key)
                if epochs_build(name) and stack.source.swe != "epoch" and name not in stack.substitutes:
                    with_swe_images.add(host)
    allowances = await asyncio.gather(*(pinning.allowance(next(iter(each))) for each in pulls.values()))
    return [
        PullNeed(host, len(pulls[host]), frozenset(keys[host]), host in with_swe_images, allowance)
        for host, allowance in zip(pulls, allowances, strict=True)
    ]


def are_in_daemon(image_names: Iterable[str]) -> bool:
    """Tell whether this machine's Docker daemon has every one of these images."""
    return all(map(daemon.inspect, image_names))


def hosts_for_logins(stacks: Mapping[str, Stack]) -> set[str]:
    """List the registries that the stacks may pull from. Epoch AI's images are public, and need no login."""
    hosts = set()
    for stack in stacks.values():
        for name, image in _pulled(stack, {}):
            source = image.source if image else stack.substitutes.get(name, name)
            if not names.is_bundled(source) and not source.startswith((names.ARCHIVE, names.DAEMON)):
                plain = source.removeprefix(names.REGISTRY)
                if source == name and stack.source.swe == "epoch" and stack.source.is_chosen:
                    plain = epochs_build(name) or plain  # only the default falls back on the official image
                if not plain.startswith(EPOCH_PREFIX):
                    hosts.add(names.parse(names.through(plain, stack.source.mirror)).host)
    return hosts


def _pulled(stack: Stack, earlier: Mapping[str, Image]) -> Iterator[tuple[str, Image | None]]:
    """Yield the name of each image that is not built, with the image if it is pinned."""
    pinned = stack.pinned
    for name in stack.pulled_names:
        yield name, pinned.get(name) or earlier.get(name)
