"""Run the VM of `vmsweep shell` on a cluster's worker, by way of a driver on the cluster's head."""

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
from vmsweep.driver.dispatch import pool_session
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.pool_session import ConnectToRay
from vmsweep.driver.dispatch.startup import WorkerSetUp
from vmsweep.driver.folder import stored_stacks
from vmsweep.driver.folder.run_pointer import RunOutcome
from vmsweep.driver.operations.operation import ScoreAgain
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.terminal import Exchange, ShellInput, ShellOptions, ShellOutput
from vmsweep.remote import bundle, environment
from vmsweep.remote.order import Order, ServeShell

ABANDONED_SECONDS = 120  # The shell ends if the client has sent nothing for this long.


@contextlib.contextmanager
def opened(
    settings: Settings, folder: Path, sandbox: str, stack: Stack, options: ShellOptions, watcher: Watcher
) -> Iterator[Exchange]:
    """Start the shell from the client. The shell takes no part in the sweep's runs, so it can be used beside one."""
    cluster = str(settings.cluster)
    path = os.path.abspath(folder)
    plan = Plan([], {sandbox: stack})
    parts = [Path(path, part) for part in (stored_stacks.FILE, "images")]
    # A shell needs the same files and variables as scoring does, with no scorer.
    like_scoring = ScoreAgain(replace(settings, send=[str(part) for part in parts if part.exists()]))
    packed = bundle.pack(like_scoring, plan, ())
    run = secrets.token_hex(8)
    keys = environment.needed(like_scoring, plan) | {"VMSWEEP_IMAGES": packed.images}
    with head_access.connect(cluster) as head:
        python = head.python()
        rpc = head.rpc
        rpc.call("runs.expect")
        python = upload.deliver(rpc, packed.bundle, packed.sources.__getitem__, python)
        order = Order(
            operation=ServeShell(packed.operation.settings, path, sandbox, options),
            bundle=packed.bundle,
            client_folder=os.getcwd(),
            ray_address=head.address,
            is_our_cluster=head.backend is not None,
        )
        about = {"cluster": str(head_access.identity(cluster)), "client": platform.node(), "folder": path}
        rpc.call("runs.begin", run, None)
        rpc.call("runs.submit", run, python, pickle.dumps(order), {"all": keys, "driver": {}}, about, head.dashboard)
        offset = 0

        def exchange(typed: ShellInput) -> ShellOutput:
            nonlocal offset
            while (reply := rpc.call("runs.talk", run, list(typed))) is None:
                state = rpc.call("runs.poll", run, offset)
                offset = state["offset"]
                for text in state["notes"]:
                    watcher.note(text)
                if state["outcome"] is not None:
                    outcome = RunOutcome.model_validate(state["outcome"])
                    raise InputError(outcome.error or "\n".join(["The shell was ended.", *outcome.reasons]))
                time.sleep(0.2)
            return ShellOutput(*reply)

        try:
            exchange(ShellInput(b"", False, None))  # The first exchange only waits until the VM has started.
            yield exchange
        finally:
            with contextlib.suppress(InputError):
                rpc.call("runs.cancel", run)


def serve(shell: ServeShell, root: str, run: Path, connect: ConnectToRay, watcher: Watcher) -> None:
    """Run on the head: start the shell on a worker, and pass each of the client's exchanges on to it."""
    folder = Path(root + shell.folder)
    stack = stored_stacks.for_shell(folder, shell.sandbox, shell.settings)

    async def relay(call_worker: Callable[..., Awaitable[Any]], stacks: dict[str, Stack]) -> None:
        await call_worker("open_shell", stacks[shell.sandbox], shell.options)
        connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        with runs.socket_path(run) as path:
            server = await asyncio.start_unix_server(lambda *pair: connections.put(pair), path, limit=1 << 20)
            os.chmod(path, 0o600)
        first = True
        with contextlib.closing(server), contextlib.suppress(TimeoutError):
            while True:
                reader, writer = await asyncio.wait_for(connections.get(), ABANDONED_SECONDS)
                with contextlib.closing(writer):
                    data, ended, size = wire.decode(await reader.readline())
                    typed = ShellInput(data, ended, tuple(size) if size else None)
                    reply = ShellOutput([], None, True) if first else await call_worker("exchange", typed)
                    first = False
                    writer.write(wire.encode(list(reply)))
                    await writer.drain()

    (run / "fetched").touch()  # A shell leaves no results for the client to fetch.
    set_up = WorkerSetUp(
        shell.settings, Plan([], {shell.sandbox: stack}), EventLog(folder), watcher, BundledImage(folder)
    )
    with connect() as cluster:
        pool_session.run(cluster, set_up, functools.partial(set_up.lend_worker, relay))
