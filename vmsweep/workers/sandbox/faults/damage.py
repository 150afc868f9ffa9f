"""Describe the limits that a sandbox has run into, and tell those that are vmsweep's own from the task's."""

from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.sandbox.vm_limits import as_typed
from vmsweep.workers.vm.replies import GuestHealth, ReplyWithLimits

NO_SHELL = "/bin/sh was removed"
_TEXTS = {
    "no_shell": NO_SHELL,
    "out_of_memory": "it ran out of memory",
    "out_of_processes": "it ran out of processes",
    "disk_full": "its disk is full",
}


def of(health: GuestHealth) -> list[str]:
    return [text for flag, text in _TEXTS.items() if getattr(health, flag)]


def default_limit_reached(reply: ReplyWithLimits, stack: Stack) -> str | None:
    """Say why the episode cannot be scored, if it has run into a limit that neither its task nor the user set."""
    for resource in filter(stack.has_default_limit, reply.exhausted):
        amount = stack.sweep_limits.defaults[resource]
        return (
            f"it ran into vmsweep's default limit {as_typed(resource, amount)}, so the episode is not scored. "
            f"To go on, set a limit of your own, such as --vm-limit {as_typed(resource, 2 * amount)} "
            "(or VMSWEEP_VM_LIMITS, under `inspect eval`). An episode that reaches your own limit is scored"
        )
    return None
