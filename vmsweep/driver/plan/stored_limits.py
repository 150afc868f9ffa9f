"""Keep a sweep to the VM limits with which its folder was begun, so that its episodes are alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.sandbox.vm_limits import SweepLimits, as_typed

KEY = "vm_limits"


def of_manifest(manifest: Mapping[str, Any]) -> SweepLimits | None:
    """Return the limits under which a folder's episodes have run, or None if it has had no sandbox yet."""
    if KEY in manifest:
        return SweepLimits.model_validate(manifest[KEY])
    return SweepLimits() if manifest["images"] else None


def applied(stacks: dict[str, Stack], begun: SweepLimits | None, where: Path | str) -> dict[str, Stack]:
    """Give the stacks the limits that a sweep was `begun` with, and those that the user has raised since.

    A default may be raised if reaching it makes an episode an error, since that is how the user mends such errors.
    Any other change raises `InputError`. More CPUs would only make some timeouts less likely than they were.
    """
    if begun is None or not stacks:
        return stacks
    asked = next(iter(stacks.values())).sweep_limits.chosen
    for resource, amount in asked.items():
        before = begun.amounts[resource]
        if amount < before or (amount > before and (resource in begun.chosen or resource == "cpus")):
            raise InputError(
                f"{where} was run with the VM limit {as_typed(resource, before)}, so episodes with "
                f"{as_typed(resource, amount)} would not be comparable. Leave that limit out, or use another --out."
            )
    limits = SweepLimits(defaults=begun.defaults, chosen=begun.chosen | asked)
    return {key: stack.model_copy(update={"sweep_limits": limits}) for key, stack in stacks.items()}


def record(manifest: dict[str, Any], stacks: Mapping[str, Stack]) -> None:
    """Add the limits of these stacks, which all have the same, to the manifest."""
    if stacks:
        manifest[KEY] = next(iter(stacks.values())).sweep_limits.model_dump()
