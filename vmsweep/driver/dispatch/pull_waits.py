"""Hold back the jobs whose images a registry will not give yet, and let them go when it will."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Group
from vmsweep.records.sandbox.pull_limits import RETRY_SECONDS, PullAllowance, PullNeed, counted
from vmsweep.records.sandbox.stack import Stack

AskWorker = Callable[..., Awaitable[Any]]
"""Calls a method of one worker."""


async def shortfalls(ask: AskWorker, stacks: Mapping[str, Stack], groups: Iterable[Group[PendingJob]]) -> list[str]:
    """Say, for each registry that has fewer pulls left than the groups' jobs need, what the user can do."""
    wanted = {key: stacks[key] for group in groups for key in sorted(group.stacks)}
    needs: list[PullNeed] = await ask("pull_needs", wanted) if any(map(_may_pull, wanted.values())) else []
    return [text for need in needs if (text := need.shortfall())]


def _may_pull(stack: Stack) -> bool:
    return not stack.is_pinned or any(image.is_from_registry for image in stack.pinned.values())


@dataclass
class _Wait:
    """One node's wait for its registries. A limit is often per address, so other nodes may still pull."""

    registries: dict[str, PullAllowance] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    """The stacks that were refused an image since the node last asked whether it may pull again."""
    lacking: dict[str, PullNeed] | None = None
    """What the node needs from each of the `registries`. This is None until the node has said."""
    due: float = 0
    asking: asyncio.Task[None] | None = None

    def blocks(self, stacks: frozenset[str]) -> bool:
        if self.lacking is None:
            return bool(stacks)
        return any(not stacks.isdisjoint(each) for each in (self.refused, *(n.stacks for n in self.lacking.values())))


class PullWaits:
    """The nodes that have met a pull limit. Each goes on with the images that it has."""

    def __init__(
        self,
        ask_node: Callable[[str], AskWorker],
        wanted: Callable[[], Mapping[str, Stack]],
        tell: Callable[[str], None],
    ) -> None:
        """`wanted` returns the stacks that jobs still need."""
        self._ask_node, self._wanted, self._tell = ask_node, wanted, tell
        self._waits: dict[str, _Wait] = {}
        self._told: set[str] = set()

    def may_run(self, node: str, group: Group[PendingJob]) -> bool:
        return node not in self._waits or not self._waits[node].blocks(group.stacks)

    def refuse(self, node: str, stack: str, allowance: PullAllowance) -> None:
        """Note that a job could not get its image on this node."""
        wait = self._waits.setdefault(node, _Wait())
        wait.refused.add(stack)
        if allowance.host not in wait.registries:
            if wait.asking:
                wait.asking.cancel()
            wait.lacking, wait.due, wait.asking = None, 0, None
        wait.registries[allowance.host] = allowance
        self.advance()

    def advance(self) -> None:
        """Have each node that is due ask its registries again."""
        for node, wait in self._waits.items():
            if wait.asking and wait.asking.done():
                wait.asking.result()
                wait.asking = None
            if wait.asking is None and time.monotonic() >= wait.due:
                wait.asking = asyncio.ensure_future(self._ask(node, wait))

    async def _ask(self, node: str, wait: _Wait) -> None:
        is_first, refused = wait.lacking is None, set(wait.refused)
        try:
            needs: list[PullNeed] = await self._ask_node(node)("pull_needs", dict(self._wanted()))
        except Exception:
            # The pool reports a lost worker. Here it means only that jobs must find out for themselves what is there.
            needs = []
        wait.lacking = {need.host: need for need in needs if need.host in wait.registries}
        if is_first:
            for allowance in wait.registries.values():
                self._announce(allowance, wait.lacking.get(allowance.host))
        else:
            wait.refused -= refused
            if not wait.refused:  # a job that was refused meanwhile shows that the limit still holds
                wait.lacking = {host: need for host, need in wait.lacking.items() if _is_closed(need)}
                wait.registries = {host: wait.registries[host] for host in wait.lacking}
        if wait.registries:
            wait.due = time.monotonic() + min(each.retry_seconds for each in wait.registries.values())
        else:
            del self._waits[node]

    def _announce(self, allowance: PullAllowance, need: PullNeed | None) -> None:
        if allowance.host not in self._told:
            self._told.add(allowance.host)
            news = (
                f"The pull limit of {allowance.host} is reached{allowance.terms}. Episodes whose images are cached go "
                "on, and the others wait. To end the wait sooner, do one of these, and run the command again:"
            )
            self._tell("\n  ".join([news, *allowance.ways_out(bool(need and need.has_swe_images))]))

    def waiting(self) -> dict[str, str]:
        """Say, for each registry that keeps jobs waiting, why it does."""
        most: dict[str, int] = {}
        for wait in self._waits.values():
            for host in wait.registries:
                need = (wait.lacking or {}).get(host)
                most[host] = max(most.get(host, 0), need.images if need else len(wait.refused))
        return {host: f"its pull limit is reached, with {counted(n, 'image')} to pull" for host, n in most.items()}

    def forget(self, node: str) -> None:
        if (wait := self._waits.pop(node, None)) and wait.asking:
            wait.asking.cancel()

    def close(self) -> None:
        for node in list(self._waits):
            self.forget(node)


def _is_closed(need: PullNeed) -> bool:
    return need.allowance is None or need.allowance.remaining == 0


class LatePins:
    """The stacks that set-up could not pin, because a registry at its pull limit would not say what a tag stands for.

    Their groups stay out of the scheduler, since a job must have its digests from the start.
    """

    def __init__(self, stacks: Mapping[str, Stack], ask: Callable[[], AskWorker | None]) -> None:
        """`ask` returns a way to call any worker, if there is one now."""
        self.stacks, self._ask = dict(stacks), ask
        self.waiting: dict[str, str] = {}
        """For each registry that keeps the stacks waiting, why it does."""
        self._asking: asyncio.Task[dict[str, Stack | str]] | None = None
        self._due = 0.0

    def advance(self, known: Mapping[str, Stack]) -> dict[str, Stack | str]:
        """Return the stacks that have been pinned since the last call or, for one that cannot be, the cause."""
        settled: dict[str, Stack | str] = {}
        if self._asking and self._asking.done():
            settled, self._asking = self._asking.result(), None
            self.stacks = {key: stack for key, stack in self.stacks.items() if key not in settled}
        if not self.stacks:
            self.waiting = {}
        elif self._asking is None and time.monotonic() >= self._due and (ask := self._ask()):
            self._asking = asyncio.ensure_future(self._pin(ask, known))
        return settled

    async def _pin(self, ask: AskWorker, known: Mapping[str, Stack]) -> dict[str, Stack | str]:
        seconds, settled = RETRY_SECONDS, {}
        try:
            needs: list[PullNeed] = await ask("pull_needs", self.stacks)
            self.waiting = {
                need.host: f"its pull limit is reached, with {counted(need.images, 'image')} to pull"
                for need in needs
                if _is_closed(need)
            }
            seconds = min((need.allowance.retry_seconds for need in needs if need.allowance), default=seconds)
            # A name keeps one digest in every stack, even if another node has pinned it.
            earlier = {name: image for stack in known.values() for name, image in stack.pinned.items()}
            found = zip(self.stacks, await ask("pin", list(self.stacks.values()), earlier), strict=True)
            settled = {key: each for key, each in found if isinstance(each, str) or each.is_pinned}
            if not self.waiting and len(settled) < len(self.stacks):
                # An image that Epoch AI has not built comes from another registry than `pull_needs` foresees.
                self.waiting = {"images": "a registry is at its pull limit"}
        except InputError as error:
            self.waiting = {"images": str(error)[:200]}
        except Exception as error:
            self.waiting = {"images": f"a worker could not look them up: {str(error).strip()[-200:]}"}
        self._due = time.monotonic() + seconds
        return settled

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()
