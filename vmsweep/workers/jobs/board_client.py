"""Carry episodes' calls on the message board to the driver, and its replies back."""

import asyncio
import itertools

from vmsweep.inspect_api import inspect_private
from vmsweep.records.board import BoardCall, BoardReply, PostRequest, ReadRequest
from vmsweep.workers.context.job_context import JobContext
from vmsweep.workers.jobs.outbox import Outbox


class BoardClient:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[BoardReply]] = {}

    async def call(self, context: JobContext, request: ReadRequest | PostRequest) -> BoardReply:
        """Send a job's request to read or post, and wait for the driver's reply. A replay gets the recorded reply."""
        if context.replayer and (recorded := context.replayer.board_reply(request)):
            return recorded
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.Future()
        try:
            with inspect_private.sample_wait():
                await self._outbox.put(BoardCall(number, context.job.id, request))
                return await reply
        finally:
            del self._waiting[number]

    def answer(self, number: int, reply: BoardReply) -> None:
        """Deliver the driver's reply to the call that has this number, if that call is still waiting."""
        if (waiter := self._waiting.get(number)) and not waiter.done():
            waiter.set_result(reply)
