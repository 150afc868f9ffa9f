"""Hold what one process's sandboxes share: the accelerator, the pinned images and the loaded snapshots."""

import asyncio
import contextlib
import json
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from vmsweep.common import capacity
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.compose.stacks import StackReader
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.pull_limits import PullLimit
from vmsweep.records.sandbox.stack import AcceleratorName, Image, Stack
from vmsweep.vm_images import jail, required_programs
from vmsweep.vm_images.agents import packages
from vmsweep.vm_images.cache import cache_store, eviction
from vmsweep.vm_images.images import bundled, pinning
from vmsweep.vm_images.sources import names
from vmsweep.vm_images.sources.oci import digest_of
from vmsweep.workers.context import job_context
from vmsweep.workers.density.seat import TENANT
from vmsweep.workers.sandbox.tools import preinstall
from vmsweep.workers.vm import accelerator, image_builder, snapshots
from vmsweep.workers.vm.errors import VmMoved

LOOKUPS_AT_ONCE = 8
IDLE_SNAPSHOTS = 2  # This many stay loaded for the next episode, unless the node is short of memory.


class _LoadedSnapshot:
    """An asyncio task holds the snapshot, so that it is released properly even if the loop ends with no clean-up."""

    def __init__(self, opening: AbstractAsyncContextManager[snapshots.Snapshot]) -> None:
        self.users = 0
        self.ready: asyncio.Future[snapshots.Snapshot] = asyncio.Future()
        self.holder = asyncio.ensure_future(self._hold(opening))

    async def _hold(self, opening: AbstractAsyncContextManager[snapshots.Snapshot]) -> None:
        try:
            async with opening as snapshot:
                self.ready.set_result(snapshot)
                await asyncio.Future()  # Wait until this task is cancelled.
        except Exception as error:
            self.ready.set_exception(error)

    @property
    def worth_keeping(self) -> bool:
        """Tell whether to keep the outcome of loading: a snapshot, or bad input that would only fail again, slowly."""
        if not self.ready.done() or isinstance(self.ready.exception(), Unavailable):
            return False
        return isinstance(self.ready.exception(), InputError | None)


def _open_snapshot(stack: Stack, chosen: AcceleratorName) -> AbstractAsyncContextManager[snapshots.Snapshot]:
    # The name of the tools' folder has their version in it.
    tools = snapshots.ExtraStep(inspect_private.SANDBOX_TOOLS_DIR, preinstall.start_tools) if stack.has_tools else None
    builder = image_builder.make_builder(chosen, stack.vm_size(capacity.cores()))
    return snapshots.load(stack, chosen, builder, tools, accelerator.time_factor(chosen))


@dataclass
class SharedState:
    allow_emulation: bool = False
    scheduled: bool = False
    """This is true if a sweep's driver decides how many VMs run here."""
    _pull_limits: dict[str, PullLimit] = field(default_factory=dict)
    _bundled: tuple[str, cache_store.CacheEntry] | None = None
    """This holds the digest and the cache entry of the sweep's build of the bundled image, so it is not evicted."""
    _accelerator: AcceleratorName | None = None
    _reader: StackReader | None = None
    _pins: dict[str, Image] = field(default_factory=dict)
    _agents: dict[WantedAgent, asyncio.Task[AgentProgram]] = field(default_factory=dict)
    _loaded: dict[str, _LoadedSnapshot] = field(default_factory=dict)
    _with_second_vms: set[str] = field(default_factory=set)
    """The second VMs of the stacks that have these keys have their snapshots in the cache."""
    _accelerator_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _pin_locks: dict[str, asyncio.Lock] = field(default_factory=dict)
    _lookup_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LOOKUPS_AT_ONCE))

    async def accelerator(self) -> AcceleratorName:
        """Return the accelerator to use. The first call checks that this machine can run VMs."""
        async with self._accelerator_lock:
            if self._accelerator is None:
                required_programs.require_programs()
                eviction.limit()  # This raises if the user's setting is malformed.
                await jail.require_jail()
                chosen = await accelerator.choose(self.allow_emulation)
                accelerator.time_factor(chosen)  # This too is called only to check the user's setting.
                self._accelerator = chosen
        return self._accelerator

    async def use_bundled(self, digest: str, archive: bytes | None) -> bool:
        """Use this build of the bundled image. Return False if the node lacks the build and no archive was given."""
        if archive is None and not await bundled.is_held(digest):
            return False
        if archive:
            entry = await bundled.adopt(digest, archive)
        else:
            entry = await bundled.layout(digest)
        self._bundled = digest, entry
        return True

    def reader(self) -> StackReader:
        if self._reader is None:
            self._reader = StackReader()
        return self._reader

    def keep_pins(self, earlier: Mapping[str, Image]) -> None:
        """Use these images again, whatever their names stand for now.

        A registry or a daemon can be asked for a digest. An archive holds only its current image, so the earlier one
        serves only if this node still has it.
        """
        self._pull_limits.clear()
        for name, image in earlier.items():
            if image.source.startswith((names.REGISTRY, names.DAEMON)) or pinning.is_cached(image):
                self._pins[name] = image

    async def pin(self, stack: Stack, limited: dict[str, PullLimit] | None = None) -> Stack:
        """Return the stack with its images pinned to digests. A name keeps its digest for the rest of the run."""
        pinned = dict(stack.images)
        for name in stack.image_names:
            if name in pinned:
                continue
            if build := stack.builds.get(name):
                bases = {base: await self._resolve(base, stack, limited) for base in build.bases}
                inputs = json.dumps([build.key, [base.digest for base in bases.values()]])
                pinned[name] = Image(
                    name=name, digest=digest_of(inputs.encode()), source="build", build=build, bases=bases
                )
            else:
                pinned[name] = await self._resolve(name, stack, limited)
        return stack.model_copy(update={"images": pinned})

    async def pin_agents(self, wanted: Iterable[WantedAgent]) -> dict[WantedAgent, AgentProgram]:
        """Return the program of each agent, which is looked up only once. In a sweep, the driver does this instead."""
        wanted = sorted(wanted, key=str)
        for each in wanted:
            if each not in self._agents:
                self._agents[each] = asyncio.create_task(asyncio.to_thread(packages.resolve, each))
        return {each: await asyncio.shield(self._agents[each]) for each in wanted}

    async def pin_or_leave(self, stack: Stack) -> Stack:
        """Pin the stack's images for a sweep, but leave out those whose tags a pull limit keeps us from looking up."""
        with contextlib.suppress(PullLimit):
            return await self.pin(stack, self._pull_limits)
        pinned = dict(stack.images)
        for name in set(stack.image_names) - stack.builds.keys() - pinned.keys():
            with contextlib.suppress(PullLimit):
                pinned[name] = await self._resolve(name, stack, self._pull_limits)
        return stack.model_copy(update={"images": pinned})

    async def warm(self, stack: Stack) -> None:
        """Take the stack's snapshots now, unless a pull limit keeps its images away. Its jobs then wait for them."""
        if stack.is_pinned:
            with contextlib.suppress(PullLimit):
                async with self.snapshot(stack):
                    pass
                await self.prepare_second_vms(stack)

    async def prepare_second_vms(self, stack: Stack) -> None:
        """Take the snapshots of a stack's second VMs. A failure after the agent has run would waste its work."""
        if stack.second_vms and stack.key not in self._with_second_vms:
            with job_context.waiting_for("image"):
                for second in stack.second_vms:
                    async with self.snapshot(stack, second):
                        pass
            self._with_second_vms.add(stack.key)

    async def _resolve(self, name: str, stack: Stack, limited: dict[str, PullLimit] | None) -> Image:
        """Return the image that the name stands for, which is looked up only once in a run."""
        async with self._pin_locks.setdefault(name, asyncio.Lock()), self._lookup_slots:
            if name not in self._pins:
                digest = self._bundled[0] if self._bundled else None
                source = stack.substitutes.get(name, name)
                self._pins[name] = await pinning.resolve(name, source, digest, stack.source, limited)
        # An image that an earlier run pinned is pulled through this run's mirror.
        return self._pins[name].with_mirror(stack.source.mirror)

    @contextlib.asynccontextmanager
    async def snapshot(self, stack: Stack, second: str | None = None) -> AsyncIterator[snapshots.Snapshot]:
        """Lend the snapshot of the stack, or of one of its second VMs. It is loaded once for all who use it at once."""
        chosen = await self.accelerator()
        key = f"{stack.key}/{second}" if second else stack.key
        async with self.lend(key, lambda: _open_snapshot(stack.of_one_vm(second), chosen)) as snapshot:
            yield snapshot

    @contextlib.asynccontextmanager
    async def lend(
        self, key: str, open_snapshot: Callable[[], AbstractAsyncContextManager[snapshots.Snapshot]]
    ) -> AsyncIterator[snapshots.Snapshot]:
        """Lend the snapshot that is loaded under this key, and open it first if there is none."""
        loaded = self._loaded.pop(key, None) or _LoadedSnapshot(open_snapshot())
        self._loaded[key] = loaded  # The most recently used snapshot goes last.
        loaded.users += 1
        try:
            try:
                snapshot = await asyncio.shield(loaded.ready)
            except PullLimit as limit:
                if context := job_context.current():
                    context.result.pull_limit = limit.allowance
                raise
            except VmMoved as moved:  # The VM that was taking the snapshot belongs to every job that waits for it.
                if tenant := TENANT.get():
                    tenant.moved_for = moved.resource
                raise
            yield snapshot
        finally:
            loaded.users -= 1
            await self.unload_idle(keep=IDLE_SNAPSHOTS)

    async def release(self) -> None:
        """Forget the images that the finished run pinned, unload its idle snapshots and trim the cache."""
        self._pins.clear()
        self._with_second_vms.clear()
        self._reader = None
        await self.unload_idle(keep=0)
        await asyncio.to_thread(eviction.trim)

    async def unload_idle(self, keep: int) -> None:
        """Unload all idle snapshots but the `keep` most recently used, and any that is not worth keeping."""
        idle = [key for key, loaded in self._loaded.items() if loaded.users == 0]
        most_recent = list(reversed(idle))[:keep]
        dropped = [key for key in idle if key not in most_recent or not self._loaded[key].worth_keeping]
        holders = [self._loaded.pop(key).holder for key in dropped]
        for holder in holders:
            holder.cancel()
        if holders:
            await asyncio.wait(holders)


_states_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, SharedState] = weakref.WeakKeyDictionary()


def current() -> SharedState:
    """Return the state that belongs to the running event loop.

    The state cannot live in the provider, because Inspect calls the provider's class and not an object. Each loop has
    its own, because Inspect starts a new event loop for each `eval()`.
    """
    loop = asyncio.get_running_loop()
    if loop not in _states_by_loop:
        _states_by_loop[loop] = SharedState()
    return _states_by_loop[loop]
