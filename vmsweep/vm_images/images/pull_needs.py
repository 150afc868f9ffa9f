"""Count the images that this node still has to pull for a sweep, and ask each registry how many pulls it has left."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from vmsweep.records.sandbox.image_source import EPOCH_PREFIX, epochs_build
from vmsweep.records.sandbox.pull_limits import PullNeed
from vmsweep.records.sandbox.stack import Image, Stack
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import daemon, names


async def needs(stacks: Mapping[str, Stack], earlier: Mapping[str, Image]) -> list[PullNeed]:
    """Return a `PullNeed` for each registry that this node has to pull from. Asking costs no pull.

    The stacks need not be pinned. `earlier` holds the images that were pinned before, by name.
    """
    shared = await pinning.shared_cache_keys()
    pull_by_name: dict[str, str | None] = {}
    # Each host has a set of pulls, which is kept as a dict so that it stays in the stacks' order.
    pulls: dict[str, dict[str, None]] = defaultdict(dict)
    stack_keys: dict[str, set[str]] = defaultdict(set)
    with_swe_images = set()
    for key, stack in stacks.items():
        for name, image in _pulled_images(stack, earlier):
            if name not in pull_by_name:
                found = image or await pinning.guess(name, stack.substitutes.get(name, name), stack.source)
                pull_by_name[name] = pinning.pull_needed(found, stack.source.mirror, shared) if found else None
            if pull := pull_by_name[name]:
                host = names.parse(pull).host
                pulls[host][pull] = None
                stack_keys[host].add(key)
                if epochs_build(name) and stack.source.swe != "epoch" and name not in stack.substitutes:
                    with_swe_images.add(host)
    allowances = await asyncio.gather(*(pinning.allowance(next(iter(each))) for each in pulls.values()))
    return [
        PullNeed(
            host=host,
            images=len(pulls[host]),
            stacks=frozenset(stack_keys[host]),
            has_swe_images=host in with_swe_images,
            allowance=allowance,
        )
        for host, allowance in zip(pulls, allowances, strict=True)
    ]


def are_in_daemon(image_names: Iterable[str]) -> bool:
    """Tell whether this machine's Docker daemon has every one of these images."""
    return all(map(daemon.inspect, image_names))


def hosts_for_logins(stacks: Mapping[str, Stack]) -> set[str]:
    """List the registries that the stacks may pull from. Epoch AI's images are public, and need no login."""
    hosts = set()
    for stack in stacks.values():
        for name, image in _pulled_images(stack, {}):
            source = image.source if image else stack.substitutes.get(name, name)
            if not names.is_bundled(source) and not source.startswith((names.ARCHIVE, names.DAEMON)):
                reference = source.removeprefix(names.REGISTRY)
                if source == name and stack.source.swe == "epoch" and stack.source.is_chosen:
                    # A user who asks for Epoch AI's builds never falls back on the official image.
                    reference = epochs_build(name) or reference
                if not reference.startswith(EPOCH_PREFIX):
                    hosts.add(names.parse(names.via_mirror(reference, stack.source.mirror)).host)
    return hosts


def _pulled_images(stack: Stack, earlier: Mapping[str, Image]) -> Iterator[tuple[str, Image | None]]:
    """Yield the name of each image that is not built, with the image if it is pinned."""
    pinned = stack.pinned
    for name in stack.pulled_names:
        yield name, pinned.get(name) or earlier.get(name)
