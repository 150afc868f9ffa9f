"""Tell which of a sandbox's failed network attempts can spoil an episode, and explain them to the user."""

from collections.abc import Collection, Iterable

from vmsweep.common.text import printable
from vmsweep.contracts.network_policy import NOT_ON_THE_TASKS_LIST
from vmsweep.records.sandbox.network import NetworkAttempt

MAX_HOSTS_NAMED = 5


class CutOff(RuntimeError):
    """A task's set-up, scorer or verifier failed after a connection of its own was blocked or broken."""


def cut_off(attempts: Iterable[NetworkAttempt]) -> list[NetworkAttempt]:
    """Return the attempts that the run's policy blocked, or that failed outside the VM.

    Two kinds are left out, since they would fail on any network: those that the task's own policy forbids, and
    those to a name with no dot, such as that of a Compose service which has stopped.
    """
    failed = (each for each in attempts if each.problem not in (None, NOT_ON_THE_TASKS_LIST))
    return [each for each in failed if each.allowed or "." in each.host]


def needed_by_tests(
    failed: Iterable[NetworkAttempt], control: Collection[NetworkAttempt], passed: bool
) -> list[NetworkAttempt]:
    """Return those of an episode's failed attempts that its tests needed, as a control run without the agent shows.

    `control` holds that run's attempts, and `passed` says whether its tests passed. The tests need each host that
    they also contact in the control run, unless they pass there although the host is cut off.
    """
    targets = {each.target for each in control}
    if passed:
        targets -= {each.target for each in cut_off(control)}
    return [each for each in failed if each.target in targets]


def explain(who: str, failed: Iterable[NetworkAttempt]) -> str:
    """Say which hosts `who` could not reach, and what to do about that."""
    by_target = {each.target: each for each in failed}
    named = [f"{printable(target)} ({each.problem})" for target, each in by_target.items()]
    if len(named) > MAX_HOSTS_NAMED:
        named[MAX_HOSTS_NAMED:] = [f"and {len(named) - MAX_HOSTS_NAMED} more"]
    if not any(each.blocked for each in by_target.values()):
        advice = "--network allows this, so check that the node can reach it, and run again."
    else:
        advice = "Allow what it needs with --network, or with VMSWEEP_NETWORK under `inspect eval`."
    return f"{who} could not reach {', '.join(named)}. {advice}"
