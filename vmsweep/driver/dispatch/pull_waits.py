"""Hold back the jobs whose images a registry will not give yet, and let them go when it will."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.messages import AskWorker
from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Group
from vmsweep.records.sandbox.pull_limits import RETRY_SECONDS, PullAllowance, PullNeed, count_with_noun
from vmsweep.records.sandbox.stack import Stack


async def shortfalls(ask: AskWorker, stacks: Mapping[str, Stack], groups: Iterable[Group[PendingJob]]) -> list[str]:
    """Say, for each registry that has fewer pulls left than the groups' jobs need, what the user can do."""
    wanted = {key: stacks[key] for group in groups for key in sorted(group.stacks)}
    if not any(_may_pull(stack) for stack in wanted.values()):
        return []
    needs: list[PullNeed] = await ask("pull_needs", wanted)
    return [text for need in needs if (text := need.shortfall())]


def _may_pull(stack: Stack) -> bool:
    return not stack.is_pinned or any(image.is_from_registry for image in stack.pinned.values())


@dataclass
class _Wait:
    """This tracks one node's wait for its registries. A limit is often per address, so other nodes may still pull."""

    registries: dict[str, PullAllowance] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    """These stacks were refused an image since the node last asked whether it may pull again."""
    lacking: dict[str, PullNeed] | None = None
    """This says what the node needs from each of the `registries`. It is None until the node has said."""
    due: float = 0
    """The node asks its registries again at this time on the monotonic clock."""
    asking: asyncio.Task[None] | None = None

    def blocks(self, stacks: frozenset[str]) -> bool:
        """Tell whether jobs with these stacks must wait. All stacks must until the node has said what it lacks."""
        if self.lacking is None:
            return bool(stacks)
        if not stacks.isdisjoint(self.refused):
            return True
        return any(not stacks.isdisjoint(need.stacks) for need in self.lacking.values())


class PullWaits:
    """This tracks the nodes that have met a pull limit. Each of them goes on with the images that it has."""

    def __init__(
        self,
        ask_node: Callable[[str], AskWorker],
        wanted: Callable[[], Mapping[str, Stack]],
        tell: Callable[[str], None],
    ) -> None:
        """Begin with no waits. `wanted` returns the stacks that jobs still need, and `tell` shows the user a note."""
        self._ask_node = ask_node
        self._wanted = wanted
        self._tell = tell
        self._waits: dict[str, _Wait] = {}
        self._announced: set[str] = set()

    def may_run(self, node: str, group: Group[PendingJob]) -> bool:
        return node not in self._waits or not self._waits[node].blocks(group.stacks)

    def refuse(self, node: str, stack: str, allowance: PullAllowance) -> None:
        """Note that a job could not get its image on this node."""
        wait = self._waits.setdefault(node, _Wait())
        wait.refused.add(stack)
        if allowance.host not in wait.registries:
            if wait.asking:
                wait.asking.cancel()
            wait.lacking = None
            wait.due = 0
            wait.asking = None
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
        """Ask a node what it lacks and what its registries allow, and end its wait if they allow pulls again."""
        is_first = wait.lacking is None
        refused = set(wait.refused)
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
            if not wait.refused:  # A job that was refused meanwhile would show that the limit still holds.
                wait.lacking = {host: need for host, need in wait.lacking.items() if _is_at_limit(need)}
                wait.registries = {host: wait.registries[host] for host in wait.lacking}
        if wait.registries:
            wait.due = time.monotonic() + min(each.retry_seconds for each in wait.registries.values())
        else:
            del self._waits[node]

    def _announce(self, allowance: PullAllowance, need: PullNeed | None) -> None:
        if allowance.host not in self._announced:
            self._announced.add(allowance.host)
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
        return {
            host: f"its pull limit is reached, with {count_with_noun(n, 'image')} to pull" for host, n in most.items()
        }

    def forget(self, node: str) -> None:
        if (wait := self._waits.pop(node, None)) and wait.asking:
            wait.asking.cancel()

    def close(self) -> None:
        for node in list(self._waits):
            self.forget(node)


def _is_at_limit(need: PullNeed) -> bool:
    return need.allowance is None or need.allowance.remaining == 0


class LatePins:
    """This keeps trying to pin the stacks whose tags a registry at its pull limit would not resolve during set-up.

    The groups of those stacks stay out of the scheduler, since a job must have its digests from the start.
    """

    def __init__(self, stacks: Mapping[str, Stack], ask: Callable[[], AskWorker | None]) -> None:
        """Begin with these unpinned stacks. `ask` returns a way to call some worker, or None if there is no worker."""
        self.stacks = dict(stacks)
        self._ask = ask
        self.waiting: dict[str, str] = {}
        """This says, for each registry that keeps the stacks waiting, why it does."""
        self._asking: asyncio.Task[dict[str, Stack | str]] | None = None
        self._due = 0.0

    def advance(self, known: Mapping[str, Stack]) -> dict[str, Stack | str]:
        """Return the stacks that have been pinned since the last call or, for one that cannot be, the cause."""
        settled: dict[str, Stack | str] = {}
        if self._asking and self._asking.done():
            settled = self._asking.result()
            self._asking = None
            self.stacks = {key: stack for key, stack in self.stacks.items() if key not in settled}
        if not self.stacks:
            self.waiting = {}
        elif self._asking is None and time.monotonic() >= self._due and (ask := self._ask()):
            self._asking = asyncio.ensure_future(self._pin(ask, known))
        return settled

    async def _pin(self, ask: AskWorker, known: Mapping[str, Stack]) -> dict[str, Stack | str]:
        seconds = RETRY_SECONDS
        settled = {}
        try:
            needs: list[PullNeed] = await ask("pull_needs", self.stacks)
            self.waiting = {
                need.host: f"its pull limit is reached, with {count_with_noun(need.images, 'image')} to pull"
                for need in needs
                if _is_at_limit(need)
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
