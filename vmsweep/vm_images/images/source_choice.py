"""Give a sweep one kind of SWE-bench images, Epoch AI's or the official ones, and keep it to that kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.image_source import SweBuilds, epochs_build
from vmsweep.records.sandbox.stack import Stack
from vmsweep.vm_images.images import pull_needs

_WHOSE = {"epoch": "Epoch AI's", "official": "the official"}


def of_one_kind(stacks: dict[str, Stack], runs_here: bool) -> dict[str, Stack]:
    """Set aside the built-in tasks' default, Epoch AI's builds, where the whole sweep is better off without it.

    That is so if another task asks for an official image, since a name has one digest in a sweep. It is also so if
    this machine's Docker daemon has every official image that is needed.
    """
    own = {key: stack for key, stack in stacks.items() if _has_swe_image(stack)}
    by_default = [key for key, stack in own.items() if stack.source.swe == "epoch" and not stack.source.is_chosen]
    if not by_default:
        return stacks
    if len(by_default) == len(own):
        needed = {name for stack in own.values() for name in stack.pulled_names if name not in stack.substitutes}
        needed = set(filter(epochs_build, needed))
        if not (runs_here and needed and pull_needs.are_in_daemon(needed)):
            return stacks
    return stacks | {key: _with_builds(stacks[key], "official") for key in by_default}


def as_begun(stacks: dict[str, Stack], manifest: Mapping[str, Any], folder: Path) -> dict[str, Stack]:
    """Give the stacks the builds that the manifest records. Raise `InputError` if the user asks for others."""
    builds = manifest.get("swe_images")
    if builds is None and any(map(epochs_build, manifest["images"])):
        builds = "official"  # the folder was written before there was a choice
    if builds is None:
        return stacks

    def kept(stack: Stack) -> Stack:
        if stack.source.swe == builds or not _has_swe_image(stack):
            return stack
        if stack.source.is_chosen:
            raise InputError(
                f"{folder} was begun with {_WHOSE[builds]} builds of the SWE-bench images, and the image source is "
                f"now {stack.source.swe}. Give --image-source {builds} to go on with it, or use another --out."
            )
        return _with_builds(stack, builds)

    return {key: kept(stack) for key, stack in stacks.items()}


def record(manifest: dict[str, Any], stacks: Mapping[str, Stack]) -> None:
    """Add to the manifest whose builds the sweep uses, and where each image was first taken from."""
    for stack in stacks.values():
        if _has_swe_image(stack):
            manifest.setdefault("swe_images", stack.source.swe)
        for name, image in stack.pinned.items():
            manifest.setdefault("image_origins", {}).setdefault(name, image.origin)


def _with_builds(stack: Stack, builds: SweBuilds) -> Stack:
    return stack.model_copy(update={"source": stack.source.model_copy(update={"swe": builds})})


def _has_swe_image(stack: Stack) -> bool:
    return any(map(epochs_build, stack.pulled_names))
