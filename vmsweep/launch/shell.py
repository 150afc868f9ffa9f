"""Start the VM of `vmsweep shell`, on this machine or on a cluster."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.folder import stored_stacks
from vmsweep.driver.progress import Watcher
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.terminal import Exchange, ShellOptions
from vmsweep.vm_images import progress


def opened(
    settings: Settings, folder: Path, sandbox: str, options: ShellOptions, watcher: Watcher
) -> contextlib.AbstractContextManager[Exchange]:
    """Start a VM of the stored stack whose key is `sandbox`, and yield the function that talks to its shell."""
    stack = stored_stacks.for_shell(folder, sandbox, settings)
    if settings.cluster is None:
        return _open_locally(settings, folder, stack, options, watcher)

    from vmsweep.remote import remote_shell

    return remote_shell.opened(settings, folder, sandbox, stack, options, watcher)


@contextlib.contextmanager
def _open_locally(
    settings: Settings, folder: Path, stack: Stack, options: ShellOptions, watcher: Watcher
) -> Iterator[Exchange]:
    from vmsweep.workers import shell
    from vmsweep.workers.sandbox import shared_state

    async def start() -> shell.OpenShell:
        here = shared_state.current()
        here.allow_emulation = settings.allow_emulation
        resources.push_async_callback(here.release)
        await BundledImage(folder).send_to(lambda method, *arguments: getattr(here, method)(*arguments))
        return await resources.enter_async_context(shell.opened(stack, options))

    progress.send_to(watcher.note)
    resources = contextlib.AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            started = runner.run(start())
            yield lambda typed: runner.run(started.exchange(typed))
        finally:
            runner.run(resources.aclose())
