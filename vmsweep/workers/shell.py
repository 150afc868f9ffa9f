"""Run the command of `vmsweep shell` in a fresh VM that has an episode's final files, or has replayed its turns."""

import asyncio
import contextlib
import os
import pickle
from collections.abc import AsyncIterator, Callable
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.records.jobs import Job, JobResult, PickledJob
from vmsweep.records.model_calls import PermitRequest
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.terminal import ShellOptions
from vmsweep.workers.jobs.eval_loop import EvalLoop
from vmsweep.workers.jobs.outbox import Outbox
from vmsweep.workers.sandbox import final_files, shared_state
from vmsweep.workers.sandbox.session import Session
from vmsweep.workers.sandbox.shells.open_shell import OpenShell, as_input_error
from vmsweep.workers.vm import accelerator


@contextlib.asynccontextmanager
async def opened(stack: Stack, options: ShellOptions) -> AsyncIterator[OpenShell]:
    """Start a VM, restore the episode's files and start the command. The VM is destroyed on exit."""
    shared = shared_state.current()
    async with contextlib.AsyncExitStack() as owned:
        with as_input_error():
            await shared.accelerator()
            snapshot = await owned.enter_async_context(shared.snapshot(await shared.pin(stack)))
            vm = await owned.enter_async_context(snapshot.clone())
            await final_files.restore(vm, options.files, accelerator.time_factor(snapshot.hardware.accelerator))
        yield owned.enter_context(contextlib.closing(await OpenShell.start(vm, snapshot.services[0], options)))


@contextlib.asynccontextmanager
async def after_prefix(
    job: Job, settings: Settings, options: ShellOptions, note: Callable[[str], None]
) -> AsyncIterator[OpenShell]:
    """Run a branch up to the end of its prefix, hold it there, and start the command. This patches Inspect for good."""
    os.environ["INSPECT_DISPLAY"] = "none"
    loop = EvalLoop(Outbox(), settings)
    loop.take_over_connections()
    running = asyncio.ensure_future(loop.run())
    ended = asyncio.ensure_future(_cause_of_end(loop))
    try:
        context = await loop.submit(PickledJob(job.id, job.payload.kind, job.cell, job.spec, pickle.dumps(job)))
        if not (context and context.replayer):
            raise InputError(f"The episode cannot be replayed: {await ended}")
        replayer = context.replayer
        held = replayer.stop_after_prefix()
        outcomes: list[asyncio.Future[Any]] = [held, ended, running]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not held.done():
            held.cancel()
            raise InputError(
                f"The episode cannot be replayed: {ended.result() if ended.done() else 'Inspect has ended'}"
            )
        if replayer.prefix and replayer.prefix.divergence:
            note(f"The sandbox is not quite as it was: {replayer.prefix.divergence}.")
        session = replayer.sandbox
        assert isinstance(session, Session)
        number = next(session.command_numbers)
        with contextlib.closing(await OpenShell.start(session.vm, session.services[0], options, number)) as shell:
            yield shell
    finally:
        ended.cancel()
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def _cause_of_end(loop: EvalLoop) -> str:
    """Wait for the job's result, and refuse every request for a permit, so that no model is asked."""
    while True:
        for message in await loop.outbox.take(seconds=60):
            if isinstance(message, PermitRequest):
                loop.permits.answer(message.permit, f"its solver asks {message.model} something that it did not before")
            elif isinstance(message, JobResult):
                return message.cause or "it ended before that turn"
