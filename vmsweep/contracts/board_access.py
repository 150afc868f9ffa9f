"""Give an episode's board tools their way to the driver, without a task having to import a worker's code."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from vmsweep.records.board import BoardReply, PostRequest, ReadRequest

CALL_BOARD: ContextVar[Callable[[ReadRequest | PostRequest], Awaitable[BoardReply]] | None] = ContextVar(
    "call_board", default=None
)
"""A worker sets this for each episode. Outside a sweep it is None, and there is no board."""
