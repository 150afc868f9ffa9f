"""Give some work a pool of Ray actors, and stop that work at Ctrl-C."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.ray_actors import ActorPool
from vmsweep.driver.dispatch.startup import WorkerSetUp
from vmsweep.records.jobs import WorkerStart
from vmsweep.records.ray_cluster import RayCluster
from vmsweep.records.settings.run_settings import without_tasks

ConnectToRay = Callable[[], AbstractContextManager[RayCluster]]
"""Such a function starts or joins a Ray cluster, for as long as its context manager is open."""
SILENCE_SECONDS = 600


def silence_seconds() -> int:
    """Return for how long a task's code may block its worker before the worker counts as lost."""
    silence = os.environ.get("VMSWEEP_SILENCE_SECONDS") or str(SILENCE_SECONDS)
    if not silence.isdecimal() or int(silence) < 10:
        raise InputError(f"VMSWEEP_SILENCE_SECONDS is {silence!r}, but must be a whole number from 10.")
    return int(silence)


def run(cluster: RayCluster, set_up: WorkerSetUp, work: Callable[[ActorPool], Coroutine[Any, Any, None]]) -> bool:
    """Run the work with a new pool, and end the pool's actors afterwards. Return False if the user stopped it."""
    return asyncio.run(_run(cluster, set_up, work))


async def _run(
    cluster: RayCluster, set_up: WorkerSetUp, work: Callable[[ActorPool], Coroutine[Any, Any, None]]
) -> bool:
    start = WorkerStart(os.getcwd(), without_tasks(set_up.settings), cluster.environment, cluster.import_folders)
    pool = ActorPool(cluster, start, set_up.bundled, needs_vm=bool(set_up.plan.stacks), silence=silence_seconds())
    with contextlib.closing(pool):
        working = asyncio.ensure_future(work(pool))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, a hang-up must stay ignored.
                    asyncio.get_running_loop().add_signal_handler(number, working.cancel)
        try:
            while not working.done():
                await asyncio.wait([working], timeout=0.5)
                if cluster.halt and cluster.halt.is_set():
                    working.cancel()
            await working
        except asyncio.CancelledError:
            set_up.watcher.note("Stopping. What has finished is kept, and the same command runs the rest.")
            return False
    return True
