"""Queue a worker's messages until the driver polls for them."""

import asyncio
import contextlib
from collections import deque

from vmsweep.records.jobs import WorkerMessage

CAPACITY = 256  # When the driver falls this many messages behind, episodes wait for it.


class Outbox:
    def __init__(self) -> None:
        self._messages: deque[WorkerMessage] = deque()
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    @property
    def full(self) -> bool:
        return len(self._messages) >= CAPACITY

    async def wait_for_room(self) -> None:
        while self.full:
            self._emptied.clear()
            await self._emptied.wait()

    async def put(self, message: WorkerMessage) -> None:
        """Queue a message as soon as there is room for it."""
        await self.wait_for_room()
        self.push(message)

    def push(self, message: WorkerMessage) -> None:
        """Queue a message at once, even if the outbox is full.

        Use this only for messages that cannot wait, and whose number is bounded by the jobs that are running.
        """
        self._messages.append(message)
        self._filled.set()

    async def take(self, seconds: float) -> list[WorkerMessage]:
        """Remove and return all messages, after waiting up to `seconds` for the first."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._filled.wait(), seconds)
        messages = list(self._messages)
        self._messages.clear()
        self._filled.clear()
        self._emptied.set()
        return messages
