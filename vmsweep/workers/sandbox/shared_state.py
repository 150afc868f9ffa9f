"""What one process's sandboxes share: the accelerator, pinned images and loaded snapshots."""

import asyncio
import contextlib
import json
import weakref
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from vmsweep.common.errors import InputError, Unavailable
from vmsweep.compose.stacks import StackReader
from vmsweep.records.sandbox.pull_limits import PullLimit
from vmsweep.records.sandbox.sample_record import AcceleratorName
from vmsweep.records.sandbox.stack import Image, Stack
from vmsweep.vm_images import jail, required_programs
from vmsweep.vm_images.cache import cache_store, eviction
from vmsweep.vm_images.images import bundled, pinning
from vmsweep.vm_images.sources import names
from vmsweep.vm_images.sources.oci import digest_of
from vmsweep.workers.context import job_context
from vmsweep.workers.vm import accelerator, image_builder, snapshots

LOOKUPS_AT_ONCE = 8
IDLE_SNAPSHOTS = 2  # kept loaded for the next episode; each can take up to its VM's memory


class _Loaded:
    """A task holds the snapshot, so that it is let go in good order even if the loop ends with no clean-up."""

    def __init__(self, stack: Stack, chosen: AcceleratorName) -> None:
        self.users = 0
        self.ready: asyncio.Future[snapshots.Snapshot] = asyncio.Future()
        self.holder = asyncio.ensure_future(self._hold(stack, chosen))

    async def _hold(self, stack: Stack, chosen: AcceleratorName) -> None:
        try:
            async with snapshots.load(stack, chosen, image_builder.make_builder(chosen, stack.size)) as snapshot:
                self.ready.set_result(snapshot)
                await asyncio.Future()
        except Exception as error:
            self.ready.set_exception(error)

    @property
    def worth_keeping(self) -> bool:
        """A snapshot is, and so is bad input: it would only fail again, slowly."""
        if not self.ready.done() or isinstance(self.ready.exception(), Unavailable):
            return False
        return isinstance(self.ready.exception(), InputError | None)


@dataclass
class SharedState:
    allow_emulation: bool = False
    scheduled: bool = False
    """Whether a sweep's driver decides how many VMs run here."""
    _limited: dict[str, PullLimit] = field(default_factory=dict)
    _bundled: tuple[str, cache_store.CacheEntry] | None = None
    """The digest of the bundled image's build that the sweep has used so far, held so that it is not evicted."""
    _accelerator: AcceleratorName | None = None
    _reader: StackReader | None = None
    _pins: dict[str, Image] = field(default_factory=dict)
    _loaded: dict[str, _Loaded] = field(default_factory=dict)
    _checking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _pinning: dict[str, asyncio.Lock] = field(default_factory=dict)
    _asking: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LOOKUPS_AT_ONCE))

    async def accelerator(self) -> AcceleratorName:
        """Check, once, that this machine can run VMs."""
        async with self._checking:
            if self._accelerator is None:
                required_programs.require_programs()
                eviction.limit()
                await jail.require_jail()
                chosen = await accelerator.choose(self.allow_emulation)
                accelerator.time_factor(chosen)
                self._accelerator = chosen
        return self._accelerator

    async def use_bundled(self, digest: str, archive: bytes | None) -> bool:
        """Returns False if it needs the archive."""
        if archive is None and not await bundled.is_held(digest):
            return False
        self._bundled = digest, await (bundled.adopt(digest, archive) if archive else bundled.layout(digest))
        return True

    def reader(self) -> StackReader:
        self._reader = self._reader or StackReader()
        return self._reader

    def keep_pins(self, earlier: Mapping[str, Image]) -> None:
        """Use these images again, whatever their names stand for now.

        A registry or a daemon can be asked for a digest. An archive holds only its current image, so the earlier one
        serves only if this node still has it.
        """
        self._limited.clear()
        for name, image in earlier.items():
            if image.source.startswith((names.REGISTRY, names.DAEMON)) or pinning.is_cached(image):
                self._pins[name] = image

    async def pin(self, stack: Stack, limited: dict[str, PullLimit] | None = None) -> Stack:
        """Fix the stack's images. A name keeps its digest for the rest of the run."""
        pinned = dict(stack.images)
        for name in (name for name in stack.image_names if name not in pinned):
            if build := stack.builds.get(name):
                bases = {base: await self._resolve(base, stack, limited) for base in build.bases}
                inputs = json.dumps([build.key, [base.digest for base in bases.values()]])
                pinned[name] = Image(
                    name=name, digest=digest_of(inputs.encode()), source="build", build=build, bases=bases
                )
            else:
                pinned[name] = await self._resolve(name, stack, limited)
        return stack.model_copy(update={"images": pinned})

    async def pin_or_leave(self, stack: Stack) -> Stack:
        """Fix the stack's images for a sweep. Those whose tags cannot be looked up at a pull limit are left out."""
        with contextlib.suppress(PullLimit):
            return await self.pin(stack, self._limited)
        pinned = dict(stack.images)
        for name in set(stack.image_names) - stack.builds.keys() - pinned.keys():
            with contextlib.suppress(PullLimit):
                pinned[name] = await self._resolve(name, stack, self._limited)
        return stack.model_copy(update={"images": pinned})

    async def warm(self, stack: Stack) -> None:
        """Take the stack's snapshot now, unless a pull limit keeps its images away. Its jobs then wait for them."""
        if stack.is_pinned:
            with contextlib.suppress(PullLimit):
                async with self.snapshot(stack):
                    pass

    async def _resolve(self, name: str, stack: Stack, limited: dict[str, PullLimit] | None) -> Image:
        async with self._pinning.setdefault(name, asyncio.Lock()), self._asking:
            if name not in self._pins:
                digest = self._bundled[0] if self._bundled else None
                source = stack.substitutes.get(name, name)
                self._pins[name] = await pinning.resolve(name, source, digest, stack.source, limited)
        # An image that an earlier run pinned is pulled through this run's mirror.
        return self._pins[name].through(stack.source.mirror)

    @contextlib.asynccontextmanager
    async def snapshot(self, stack: Stack) -> AsyncIterator[snapshots.Snapshot]:
        chosen = await self.accelerator()
        key = stack.key
        loaded = self._loaded.pop(key, None) or _Loaded(stack, chosen)
        self._loaded[key] = loaded  # last, as the most recently used
        loaded.users += 1
        try:
            try:
                snapshot = await asyncio.shield(loaded.ready)
            except PullLimit as limit:
                if context := job_context.current():
                    context.result.pull_limit = limit.allowance
                raise
            yield snapshot
        finally:
            loaded.users -= 1
            await self._unload(keep=IDLE_SNAPSHOTS)

    async def release(self) -> None:
        """Forget what the run that has ended fixed or loaded."""
        self._pins.clear()
        self._reader = None
        await self._unload(keep=0)
        await asyncio.to_thread(eviction.trim)

    async def unload(self, stack: str) -> None:
        """The driver needs the memory of this idle snapshot."""
        if (loaded := self._loaded.get(stack)) and not loaded.users:
            self._loaded.pop(stack).holder.cancel()
            await asyncio.wait([loaded.holder])

    async def _unload(self, keep: int) -> None:
        idle = [key for key, loaded in self._loaded.items() if loaded.users == 0]
        dropped = [key for key in idle if key not in idle[::-1][:keep] or not self._loaded[key].worth_keeping]
        holders = [self._loaded.pop(key).holder for key in dropped]
        for holder in holders:
            holder.cancel()
        if holders:
            await asyncio.wait(holders)


_hosts: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, SharedState] = weakref.WeakKeyDictionary()


def current() -> SharedState:
    """Inspect calls a provider's class, not an object, and starts a new event loop for each `eval()`."""
    loop = asyncio.get_running_loop()
    if loop not in _hosts:
        _hosts[loop] = SharedState()
    return _hosts[loop]
