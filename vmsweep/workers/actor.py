"""Define the worker, which runs jobs inside the Ray actor of `process.py`.

The driver sends the worker jobs as slots free up, and polls it for events and results. The driver names the worker's
methods in strings, so search for a method's quoted name to find its callers.
"""

import asyncio
import contextlib
import math
import os
import platform
import sys
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from vmsweep.common import capacity, secrets
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.inspect_api import loading
from vmsweep.records.board import BoardReply
from vmsweep.records.events import Event
from vmsweep.records.jobs import NodeFacts, PickledJob, WorkerMessage, WorkerStart
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.node_load import NodeLoad
from vmsweep.records.sandbox.pull_limits import PullNeed
from vmsweep.records.sandbox.stack import Image, Stack
from vmsweep.records.terminal import ShellInput, ShellOptions, ShellOutput
from vmsweep.vm_images import guest_system, progress
from vmsweep.vm_images.images import bundled, pinning, pull_needs
from vmsweep.workers import shell
from vmsweep.workers.context import activities
from vmsweep.workers.density import governor
from vmsweep.workers.jobs.eval_loop import EvalLoop
from vmsweep.workers.jobs.outbox import Outbox
from vmsweep.workers.sandbox import shared_state
from vmsweep.workers.sandbox.tools import agent_disks
from vmsweep.workers.vm import accelerator

LOAD_SECONDS = 0.9  # This is a little less than the longest time between two polls.

T = TypeVar("T")


class Worker:
    """A worker runs many jobs at once, in a process that it has to itself."""

    def __init__(self, start: WorkerStart) -> None:
        os.environ.update(start.environment, INSPECT_DISPLAY="none")
        secrets.remember_environment()
        os.chdir(start.folder)
        sys.path[:0] = [folder for folder in start.import_folders if folder not in sys.path]
        self._settings = start.settings
        self._outbox = Outbox()
        self._eval_loop = EvalLoop(self._outbox, start.settings)
        self._eval_loop.take_over_connections()
        self._running: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[object]] = set()
        self._load_due = math.inf
        self._until_killed = contextlib.AsyncExitStack()
        progress.send_to(self._report_progress)

    def _report_progress(self, text: str) -> None:
        if not self._outbox.full:
            self._outbox.push(Event("setup", {"text": text}))

    async def check(self, needs_vm: bool) -> NodeFacts:
        """Describe this node. Raises `InputError` if it cannot run what the sweep needs."""
        shared_state.current().allow_emulation = self._settings.allow_emulation
        chosen = await shared_state.current().accelerator() if needs_vm else None
        if needs_vm:
            self._load_due = time.monotonic()
        return NodeFacts(
            name=platform.node(),
            cores=capacity.cores(),
            memory_mib=capacity.memory_mib(),
            accelerator=chosen,
            time_factor=accelerator.time_factor(chosen) if chosen else None,
        )

    async def use_bundled(self, digest: str, archive: bytes | None) -> bool:
        """Use this build of the bundled image. Return False if the node needs the archive for that."""
        return await shared_state.current().use_bundled(digest, archive)

    async def pack_bundled(self, digest: str) -> bytes:
        """Return this node's build of the bundled image as an archive, for other nodes to use."""
        return await bundled.packed(digest)

    async def pin(self, stacks: list[Stack], earlier: dict[str, Image]) -> list[Stack | str]:
        """Pin each stack's images to digests, or say why that stack cannot be used.

        The guest system is built meanwhile. `earlier` holds the images that the sweep's earlier runs pinned, by name.
        """
        shared_state.current().keep_pins(earlier)
        system = asyncio.ensure_future(guest_system.system())
        try:
            pinned = await asyncio.gather(
                *(_result_or_problem(shared_state.current().pin_or_leave(stack)) for stack in stacks)
            )
            (await system).close()
        finally:
            system.cancel()
        return pinned

    async def warm(self, stack: Stack) -> str | None:
        """Take the stack's snapshot now. If its services cannot start, say why."""
        return await _result_or_problem(shared_state.current().warm(stack))

    async def fetch_agents(self, programs: dict[WantedAgent, AgentProgram]) -> None:
        """Make the disks of these coding agents now, so that a failure stops the sweep before any episode."""
        async with agent_disks.in_use(programs):
            pass

    async def holds(self, wanted: list[Image]) -> list[str]:
        """Return the digests of the wanted images that this node has prepared before."""
        return [image.digest for image in wanted if pinning.is_cached(image)]

    async def pull_needs(self, stacks: dict[str, Stack]) -> list[PullNeed]:
        return await pull_needs.needs(stacks, {})

    async def fetch(self, wanted: list[Image]) -> None:
        """Begin to download these images in the background, ahead of the jobs that need them."""
        for image in wanted:
            self._start_in_background(self._fetch(image))

    async def _fetch(self, image: Image) -> None:
        try:
            await pinning.fetch(image)
        except Exception as error:
            self._report_progress(f"{image.name} could not be fetched ahead of its turn: {loading.describe(error)}")

    async def open_shell(self, stack: Stack, options: ShellOptions) -> None:
        self._shell = await self._until_killed.enter_async_context(shell.opened(stack, options))

    async def exchange(self, typed: ShellInput) -> ShellOutput:
        """Pass the user's input to the open shell, and return what the shell has printed."""
        return await self._shell.exchange(typed)

    async def submit(self, jobs: list[PickledJob]) -> None:
        """Start these jobs. Their results arrive through `poll`."""
        for job in jobs:
            self._start_in_background(self._eval_loop.submit(job))

    async def answer(self, permits: list[tuple[int, str | None]]) -> None:
        """Deliver the driver's answers to requests for permits. Each has a reason to refuse, or None to grant."""
        for permit, refusal in permits:
            self._eval_loop.permits.answer(permit, refusal)

    async def close_model(self, model: str, reason: str, everything: bool) -> None:
        """Stop retrying calls to this model. With `everything`, also end the calls that are in flight."""
        self._eval_loop.permits.close(model, reason, include_in_flight=everything)

    async def answer_board(self, number: int, reply: BoardReply) -> None:
        self._eval_loop.board_client.answer(number, reply)

    async def poll(self) -> list[WorkerMessage]:
        """Return the messages that are waiting for the driver.

        The first call starts the eval. A call raises `RuntimeError` if the eval has ended and no message is left.
        """
        if self._running is None:
            self._running = asyncio.ensure_future(self._eval_loop.run())
        messages = await self._outbox.take(activities.REPORT_SECONDS)
        if not messages and self._running.done():
            raise RuntimeError("Inspect's eval loop has ended") from self._running.exception()
        return [*messages, *self._eval_loop.activity_changes(), *self._load_if_due()]

    def _load_if_due(self) -> list[NodeLoad]:
        """Report the node's load, if the sweep has VMs and the last report is old. Free what can be, if it is high."""
        if time.monotonic() < self._load_due:
            return []
        self._load_due = time.monotonic() + LOAD_SECONDS
        load = replace(governor.current().load(), jobs_with_vm=self._eval_loop.jobs_with_vm())
        if load.memory.above("admit") < 0:
            self._start_in_background(shared_state.current().unload_idle(keep=0))
        return [load]

    def _start_in_background(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


async def _result_or_problem(work: Coroutine[Any, Any, T]) -> T | str:
    """Return the work's result, or the error's message if one sandbox's own image or compose file is at fault."""
    try:
        return await work
    except Unavailable:
        raise
    except InputError as error:
        return str(error)
