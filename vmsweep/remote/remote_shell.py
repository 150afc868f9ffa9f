"""Start the VM of `vmsweep shell`: here, or on a cluster's worker by way of a driver on its head."""

import asyncio
import contextlib
import functools
import os
import pickle
import platform
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vmsweep.cluster import head_access
from vmsweep.cluster.rpc_server import runs, wire
from vmsweep.cluster.transport import upload
from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.startup import ConnectToRay, Workers
from vmsweep.driver.folder import stored_stacks
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.settings.request import Request
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.terminal import ShellInput, ShellOptions, ShellOutput
from vmsweep.remote import bundle, environment, orders
from vmsweep.remote.run_pointer import Outcome
from vmsweep.vm_images import progress

ABANDONED_SECONDS = 120  # with no word from the client

Exchange = Callable[[ShellInput], ShellOutput]


def opened(
    request: Request, cluster: str | None, sandbox: str, opening: ShellOptions, watcher: Watcher
) -> contextlib.AbstractContextManager[Exchange]:
    """`request.out` is the sweep's folder, and `sandbox` a key of its stored ones."""
    assert request.out
    stack = _stack(request, request.out, sandbox)
    if cluster is None:
        return _here(request, request.out, stack, opening, watcher)
    return _there(
        request,
        cluster,
        Plan([], {sandbox: stack}),
        orders.Shell(os.path.abspath(request.out), sandbox, opening),
        watcher,
    )


def _stack(request: Request, folder: Path, sandbox: str) -> Stack:
    stored = stored_stacks.StoredStacks(folder, request.pass_env, request.images).get(sandbox)
    return stored.model_copy(update={"networked": False})


@contextlib.contextmanager
def _here(request: Request, folder: Path, stack: Stack, opening: ShellOptions, watcher: Watcher) -> Iterator[Exchange]:
    from vmsweep.workers import shell
    from vmsweep.workers.sandbox import shared_state

    async def start() -> shell.OpenShell:
        here = shared_state.current()
        here.allow_emulation = request.allow_emulation
        owned.push_async_callback(here.release)
        await BundledImage(folder).give(lambda method, *arguments: getattr(here, method)(*arguments))
        return await owned.enter_async_context(shell.opened(stack, opening))

    progress.send_to(watcher.note)
    owned = contextlib.AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            started = runner.run(start())
            yield lambda typed: runner.run(started.exchange(typed))
        finally:
            runner.run(owned.aclose())


@contextlib.contextmanager
def _there(request: Request, cluster: str, plan: Plan, shell: orders.Shell, watcher: Watcher) -> Iterator[Exchange]:
    """It takes no part in the sweep's own runs, so it can be used beside one."""
    parts = [Path(shell.folder, part) for part in (stored_stacks.FILE, "images")]
    packed = bundle.pack(replace(request, send=[str(part) for part in parts if part.exists()]), plan, ())
    run, keys = secrets.token_hex(8), environment.needed(request, plan) | {"VMSWEEP_IMAGES": packed.images}
    with head_access.reach(cluster) as head:
        python, desk = head.python(), head.desk
        desk.call("runs.expect")
        python = upload.deliver(desk, packed.kit, packed.sources.__getitem__, python)
        place = packed.kit, os.getcwd(), None, head.address, head.cluster is not None
        order = orders.Order(packed.request, None, [], *place, shell=shell)
        about = {"cluster": str(head_access.identity(cluster)), "client": platform.node(), "folder": shell.folder}
        desk.call("runs.begin", run, None)
        desk.call("runs.submit", run, python, pickle.dumps(order), {"all": keys, "driver": {}}, about, head.dashboard)
        offset = 0

        def exchange(typed: ShellInput) -> ShellOutput:
            nonlocal offset
            while (shown := desk.call("runs.talk", run, list(typed))) is None:
                state = desk.call("runs.poll", run, offset)
                offset = state["offset"]
                for text in state["notes"]:
                    watcher.note(text)
                if state["outcome"] is not None:
                    outcome = Outcome.model_validate(state["outcome"])
                    raise InputError(outcome.error or "\n".join(["The shell was ended.", *outcome.reasons]))
                time.sleep(0.2)
            return ShellOutput(*shown)

        try:
            exchange(ShellInput(b"", False, None))  # the first only waits until the VM is there
            yield exchange
        finally:
            with contextlib.suppress(InputError):
                desk.call("runs.cancel", run)


def serve(request: Request, shell: orders.Shell, root: str, run: Path, cluster: ConnectToRay, watcher: Watcher) -> None:
    """On the head: pass the client's exchanges on to a worker."""
    folder = Path(root + shell.folder)
    stack = _stack(request, folder, shell.sandbox)

    async def use(ask: Callable[..., Awaitable[Any]], stacks: dict[str, Stack]) -> None:
        await ask("open_shell", stacks[shell.sandbox], shell.opening)
        calls: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        with runs.socket_path(run) as path:
            server = await asyncio.start_unix_server(lambda *pair: calls.put(pair), path, limit=1 << 20)
            os.chmod(path, 0o600)
        first = True
        with contextlib.closing(server), contextlib.suppress(TimeoutError):
            while True:
                reader, writer = await asyncio.wait_for(calls.get(), ABANDONED_SECONDS)
                with contextlib.closing(writer):
                    data, ended, size = wire.decode(await reader.readline())
                    typed = ShellInput(data, ended, size and tuple(size))
                    shown = ShellOutput([], None, True) if first else await ask("exchange", typed)
                    first = False
                    writer.write(wire.encode(list(shown)))
                    await writer.drain()

    (run / "fetched").touch()  # there is nothing to fetch
    workers = Workers(request, Plan([], {shell.sandbox: stack}), EventLog(folder), watcher, BundledImage(folder))
    with cluster() as connection:
        workers.run_with(connection, functools.partial(workers.lend, use))
