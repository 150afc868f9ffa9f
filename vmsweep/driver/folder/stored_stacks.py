"""Store a sweep's pinned sandboxes in plans/sandboxes.json, so that an episode's files can be restored into one."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vmsweep.common import atomic, paths
from vmsweep.common.errors import InputError
from vmsweep.compose import relocation
from vmsweep.compose.image_substitutes import ImageSubstitutes
from vmsweep.compose.variables import from_host, map_strings
from vmsweep.driver.plan.hashes import named_files
from vmsweep.records.sandbox.stack import HostMount, Image, Stack, TaskFiles
from vmsweep.records.sandbox.vm_limits import SweepLimits
from vmsweep.records.settings.run_settings import Settings

FILE = "plans/sandboxes.json"
SHORTEST_SECRET = 8
"""A host's variable with a shorter value is not hidden, since such a value could turn up by chance in any text."""
_PLACEHOLDER = re.compile("\0([^\0$]+)(\\$?)\0")
"""A hidden value is stored as its variable's name between NULs. A `$` after the name means that `$` was escaped."""


def write(
    sweep: Path, stacks: Mapping[str, Stack], pass_env: Iterable[str], planned: Mapping[str, Stack] | None = None
) -> None:
    """Store the pinned stacks that are new or have new limits, with placeholders for the host's variables.

    `planned` has the stacks of the run's plan, whether or not the run has pinned them.
    """
    stored, secrets = _read(sweep), from_host(pass_env)

    def hide(text: str) -> str:
        for name, value in secrets.items():
            if len(value) >= SHORTEST_SECRET:
                text = text.replace(value, f"\0{name}\0").replace(value.replace("$", "$$"), f"\0{name}$\0")
        return text

    new = {
        key: {"cwd": os.getcwd(), "stack": map_strings(stack.model_dump(), hide)}
        for key, stack in stacks.items()
        if stack.is_pinned and (key not in stored or _limits_of(stored[key]) != stack.sweep_limits)
    }
    new |= _twins(stored | new, planned or {})
    if new:
        atomic.write(sweep / FILE, paths.as_on_client(json.dumps(stored | new).encode()))


def _limits_of(stored: Mapping[str, Any]) -> SweepLimits:
    return SweepLimits.model_validate(stored["stack"].get("sweep_limits", {}))


def _twins(stored: Mapping[str, Any], planned: Mapping[str, Stack]) -> dict[str, Any]:
    """Let each planned stack that is not stored stand for a stored one that a row with the same hash can have had.

    A finished cell pins nothing again, but its rows' keys change if vmsweep comes to another view of whether its solver
    uses Inspect's tools, or if its task now sets the limits that it used to get by default.
    """
    twins = {}
    for key in planned.keys() - stored.keys():
        variants = [planned[key].model_copy(update={"has_tools": has_tools}) for has_tools in (False, True)]
        candidates = [*(each.key for each in variants), *(each.key_in_rows for each in variants)]
        if twin := next((each for each in candidates if each in stored), None):
            twins[key] = stored[twin]
    return twins


def _read(sweep: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads((sweep / FILE).read_bytes()))
        for each in stored.values():
            Stack.model_validate(each["stack"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError, KeyError):
        raise InputError(
            f"{sweep / FILE} is damaged. It records the sweep's sandboxes and images, so restore it from a copy. "
            "If there is none, move it away: a run that has episodes left then writes it again."
        ) from None
    return stored


def as_stored(sweep: Path, key: str) -> Stack | None:
    """Return the stack that has this key, if there is one, with its placeholders and its paths as they are stored."""
    stored = _read(sweep).get(key)
    return Stack.model_validate(stored["stack"]) if stored else None


def pinned_images(sweep: Path, stacks: Iterable[Stack]) -> dict[str, Image]:
    """Return the images that earlier runs fixed for these stacks, by name.

    An image is left out if the user now takes it from another source, so that the new source is looked at.
    """
    sources = {name: other for stack in stacks for name, other in stack.substitutes.items()}
    found = {}
    for stack in (Stack.model_validate(each["stack"]) for each in _read(sweep).values()):
        images = [each for own in stack.images.values() for each in (own, *own.bases.values())]
        for image in images:
            if image.build:
                continue
            source = sources.get(image.name)
            substitute = named_files.on_client(source) if source else source
            if stack.substitutes.get(image.name) == substitute:
                found[image.name] = image.model_copy(update={"source": relocation.on_this_node(image.source)})
    return found


class StoredStacks:
    """The stacks in a sweep's folder, which `get` makes ready to run on this machine."""

    def __init__(self, sweep: Path, pass_env: Iterable[str], images: Iterable[str]) -> None:
        self._sweep = sweep
        self._stored = _read(sweep)
        self._variables = from_host(pass_env)
        self._substitutes = ImageSubstitutes(images)
        self._find = functools.cache(relocation.find)
        self._find_mount = functools.cache(relocation.find_mount)
        self.get = functools.cache(self._get)

    def _get(self, key: str) -> Stack:
        """Return the stack with this key. Raise `InputError` if this machine lacks something that it needs."""
        if not (stored := self._stored.get(key)):
            raise InputError(f"{self._sweep} does not describe the episode's sandbox: {FILE} is missing or damaged.")
        stack = Stack.model_validate(map_strings(stored["stack"], lambda text: _PLACEHOLDER.sub(self._reveal, text)))

        def find(files: TaskFiles) -> TaskFiles:
            return self._find(files, stored["cwd"])

        def find_mount(mount: HostMount) -> HostMount:
            return self._find_mount(mount, stored["cwd"])

        return relocation.relocated(stack, find, find_mount, self._substitutes)

    def _reveal(self, placeholder: re.Match[str]) -> str:
        name, was_escaped = placeholder.groups()
        if name not in self._variables:
            raise InputError(f"The sandbox was given {name}, whose value is not stored. Add --pass-env {name}.")
        value = self._variables[name]
        return value.replace("$", "$$") if was_escaped else value


def for_shell(sweep: Path, key: str, settings: Settings) -> Stack:
    """Return a stored stack with its network closed, as `vmsweep shell` runs it."""
    stack = StoredStacks(sweep, settings.pass_env, settings.substitutes).get(key)
    return stack.model_copy(update={"networked": False})
