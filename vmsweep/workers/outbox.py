"""What a worker has yet to tell the driver."""

import asyncio
import contextlib
from collections import deque

from vmsweep.records.jobs import WorkerMessage

ROOM = 256  # records; when the driver falls this far behind, episodes wait for it


class Outbox:
    def __init__(self) -> None:
        self._records: deque[WorkerMessage] = deque()
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    @property
    def full(self) -> bool:
        return len(self._records) >= ROOM

    async def room(self) -> None:
        while self.full:
            self._emptied.clear()
            await self._emptied.wait()

    async def put(self, record: WorkerMessage) -> None:
        await self.room()
        self.push(record)

    def push(self, record: WorkerMessage) -> None:
        """For what cannot wait, and is bounded by the jobs that are running."""
        self._records.append(record)
        self._filled.set()

    async def take(self, seconds: float) -> list[WorkerMessage]:
        """Everything, as soon as there is something or the time is up."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._filled.wait(), seconds)
        records = list(self._records)
        self._records.clear()
        self._filled.clear()
        self._emptied.set()
        return records
