"""The Ray actor. The driver sends it jobs as its slots free up, and polls it for events and results."""

import asyncio
import contextlib
import os
import platform

import psutil

from vmsweep.records.events import Event
from vmsweep.records.jobs import JobResult, NodeFacts, Parcel, WorkerSettings
from vmsweep.records.stack import Stack
from vmsweep.vm_images import guest_system, progress
from vmsweep.workers.eval_loop import EvalLoop
from vmsweep.workers.sandbox import host
from vmsweep.workers.vm import accelerator

OUTBOX = 1000  # records; when the driver falls this far behind, episodes wait for it


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        os.environ.update(settings.environment, INSPECT_DISPLAY="none")
        os.chdir(settings.folder)
        self._settings = settings
        self._outbox: asyncio.Queue[Event | JobResult] = asyncio.Queue(OUTBOX)
        self._eval = EvalLoop(self._outbox.put)
        self._running: asyncio.Task[None] | None = None
        self._submitting: set[asyncio.Task[None]] = set()
        progress.send_to(self._note)

    def _note(self, text: str) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._outbox.put_nowait(Event("setup", {"text": text}))

    async def check(self, needs_vm: bool) -> NodeFacts:
        """Describe this node. Raises `InputError` if it cannot run what the sweep needs."""
        host.current().allow_emulation = self._settings.allow_emulation
        chosen = await host.current().accelerator() if needs_vm else None
        return NodeFacts(
            name=platform.node(),
            cores=len(os.sched_getaffinity(0)),
            memory_mib=psutil.virtual_memory().total >> 20,
            accelerator=chosen,
            time_factor=chosen and accelerator.time_factor(chosen),
        )

    async def pin(self, stacks: list[Stack]) -> list[Stack]:
        """Fix the stacks' images to digests. The guest system is built meanwhile."""
        system = asyncio.ensure_future(guest_system.system())
        try:
            pinned = await asyncio.gather(*map(host.current().pin, stacks))
            (await system).close()
        finally:
            system.cancel()
        return pinned

    async def warm(self, stack: Stack) -> None:
        """Take the stack's snapshot now. Raises `InputError` if its services cannot start."""
        async with host.current().snapshot(stack):
            pass

    async def submit(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            task = asyncio.ensure_future(self._eval.submit(parcel))
            self._submitting.add(task)
            task.add_done_callback(self._submitting.discard)

    async def poll(self) -> list[Event | JobResult]:
        """Wait for at least one record. The first call starts the eval, and a call fails if that has ended."""
        self._running = self._running or asyncio.ensure_future(self._eval.run())
        first = asyncio.ensure_future(self._outbox.get())
        await asyncio.wait([first, self._running], return_when=asyncio.FIRST_COMPLETED)
        if not first.done():
            first.cancel()
            raise RuntimeError("Inspect's eval loop has ended") from self._running.exception()
        return [first.result(), *(self._outbox.get_nowait() for _ in range(self._outbox.qsize()))]
