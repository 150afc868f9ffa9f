"""The sweep's copy of the bundled image. No two builds are alike, so every node and every later run gets the first."""

import asyncio
import contextlib
import os
import zipfile
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from vmsweep.common import atomic, paths
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE, Stack

CallWorker = Callable[..., Awaitable[Any]]
"""Calls a method of one worker."""


class BundledImage:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep / "images"
        self._stored = min(self._folder.glob("sha256-*.zip"), default=None)
        self._digest = self._stored and self._stored.stem.replace("-", ":")
        self._archive: bytes | None = None
        self._turns = asyncio.Semaphore(4)

    async def give(self, ask: CallWorker) -> None:
        if self._digest and not await ask("use_bundled", self._digest, None):
            async with self._turns:
                if self._archive is None and self._stored:
                    self._archive = await asyncio.to_thread(self._stored.read_bytes)
                await ask("use_bundled", self._digest, self._archive)

    async def take(self, ask: CallWorker, pinned: Iterable[Stack]) -> None:
        images = (
            each for stack in pinned for image in stack.images.values() for each in (image, *image.bases.values())
        )
        if not self._digest and (used := next((each for each in images if each.source == BUNDLED_IMAGE), None)):
            # A resumed sweep may run from cached disks of a build that this node no longer has.
            if not await ask("use_bundled", used.digest, None):
                return
            self._digest = used.digest
            if zipfile.is_zipfile(self._cached()):
                self._archive = await asyncio.to_thread(self._cached().read_bytes)
            else:
                self._archive = await ask("pack_bundled", used.digest)

    def _cached(self) -> Path:
        """Return where the cache keeps the archive. Sweeps link to that file, so that they share its room on disk."""
        return paths.cache() / "bundled-copy" / f"{str(self._digest).replace(':', '-')}.zip"

    def store(self) -> None:
        """Keep the archive in the sweep's folder, for a later run on other nodes or with an empty cache."""
        if not self._archive or self._stored:
            return
        cached = self._cached()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._stored = self._folder / cached.name
        try:
            if not zipfile.is_zipfile(cached):
                cached.unlink()
            os.link(cached, self._stored)
        except OSError:
            atomic.write(self._stored, self._archive)
            with contextlib.suppress(OSError):  # the cache may be on another disk
                for older in cached.parent.glob("*.zip"):
                    older.unlink()
                cached.parent.mkdir(exist_ok=True)
                os.link(self._stored, cached)
