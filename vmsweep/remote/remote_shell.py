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
from vmsweep.driver.folder.run_pointer import Outcome
from vmsweep.driver.operations.operation import ScoreAgain
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.terminal import Exchange, ShellInput, ShellOptions, ShellOutput
from vmsweep.remote import bundle, environment
from vmsweep.remote.order import Order, ServeShell

ABANDONED_SECONDS = 120  # with no word from the client


@contextlib.contextmanager
def opened(
    settings: Settings, folder: Path, sandbox: str, stack: Stack, options: ShellOptions, watcher: Watcher
) -> Iterator[Exchange]:
    """Start the shell from the client. The shell takes no part in the sweep's runs, so it can be used beside one."""
    cluster, path, plan = str(settings.cluster), os.path.abspath(folder), Plan([], {sandbox: stack})
    parts = [Path(path, part) for part in (stored_stacks.FILE, "images")]
    # A shell needs the same files and variables as scoring does, with no scorer.
    like_scoring = ScoreAgain(replace(settings, send=[str(part) for part in parts if part.exists()]))
    packed = bundle.pack(like_scoring, plan, ())
    run, keys = secrets.token_hex(8), environment.needed(like_scoring, plan) | {"VMSWEEP_IMAGES": packed.images}
    with head_access.connect(cluster) as head:
        python, rpc = head.python(), head.rpc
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
            while (shown := rpc.call("runs.talk", run, list(typed))) is None:
                state = rpc.call("runs.poll", run, offset)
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
                rpc.call("runs.cancel", run)


def serve(shell: ServeShell, root: str, run: Path, connect: ConnectToRay, watcher: Watcher) -> None:
    """On the head: pass the client's exchanges on to a worker."""
    folder = Path(root + shell.folder)
    stack = stored_stacks.for_shell(folder, shell.sandbox, shell.settings)

    async def use(ask: Callable[..., Awaitable[Any]], stacks: dict[str, Stack]) -> None:
        await ask("open_shell", stacks[shell.sandbox], shell.options)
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
    set_up = WorkerSetUp(
        shell.settings, Plan([], {shell.sandbox: stack}), EventLog(folder), watcher, BundledImage(folder)
    )
    with connect() as cluster:
        pool_session.run(cluster, set_up, functools.partial(set_up.lend_worker, use))
