"""The sweep's copy of the bundled image. No two builds are alike, so on a cluster every node is given the first's."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from vmsweep.driver import durable
from vmsweep.records.stack import BUNDLED_IMAGE, Stack

Ask = Callable[..., Awaitable[Any]]
"""Calls a method of one worker."""


class BundledCopy:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep / "images"
        self._stored = min(self._folder.glob("sha256-*.zip"), default=None)
        self._digest = self._stored and self._stored.stem.replace("-", ":")
        self._archive: bytes | None = None
        self._turns = asyncio.Semaphore(4)

    async def give(self, ask: Ask) -> None:
        if self._digest and not await ask("use_bundled", self._digest, None):
            async with self._turns:
                if self._archive is None and self._stored:
                    self._archive = await asyncio.to_thread(self._stored.read_bytes)
                await ask("use_bundled", self._digest, self._archive)

    async def take(self, ask: Ask, pinned: Iterable[Stack]) -> None:
        images = (
            each for stack in pinned for image in stack.images.values() for each in (image, *image.bases.values())
        )
        if not self._digest and (used := next((each for each in images if each.source == BUNDLED_IMAGE), None)):
            self._archive = await ask("pack_bundled", used.digest)
            self._digest = used.digest

    def store(self) -> None:
        """For a later run, on other nodes."""
        if self._digest and self._archive and not self._stored:
            durable.write(self._folder / f"{self._digest.replace(':', '-')}.zip", self._archive)
