"""Define the Ray actor in which a worker lives.

Loading Inspect takes seconds, and is most of a sweep's start. This module imports none of it, so the actor can be made,
and can begin to load, before the driver has loaded Inspect itself or knows the sweep's settings.
"""

import os
import threading
from typing import Any

from vmsweep.common import garbage
from vmsweep.records.ray_cluster import HOME_VARIABLE

SHUTDOWN_SECONDS = 2


class WorkerProcess:
    def __init__(self) -> None:
        garbage.collect_less_often()
        if HOME_VARIABLE in os.environ:
            os.environ["HOME"] = os.environ[HOME_VARIABLE]
        os.environ["INSPECT_DISPLAY"] = "none"

    async def preload(self) -> None:
        """Import all that a first episode needs."""
        from vmsweep.inspect_api import inspect_private
        from vmsweep.workers import actor  # noqa: F401

        inspect_private.preload()

    async def begin(self, start: Any) -> None:
        """Make the worker from its `WorkerStart`. This must come before any `call`."""
        from vmsweep.workers.actor import Worker

        self._worker = Worker(start)

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the worker."""
        return await getattr(self._worker, method)(*arguments)

    def __ray_shutdown__(self) -> None:
        """Make the process exit soon after Ray asks it to.

        Ray does not kill a process that it ends gently, and Python would wait for ever for the eval's threads.
        """
        timer = threading.Timer(SHUTDOWN_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
