"""Keep a sweep's copy of the bundled image, which vmsweep builds itself and no registry has.

No two builds of that image are alike. So the driver takes the first node's build, and gives it to every other node and
every later run.
"""

import asyncio
import contextlib
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from vmsweep.common import atomic, paths
from vmsweep.driver.dispatch.messages import AskWorker
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE, Stack

MAX_PARALLEL_UPLOADS = 4


class BundledImage:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep / "images"
        self._stored = min(self._folder.glob("sha256-*.zip"), default=None)
        self._digest = self._stored.stem.replace("-", ":") if self._stored else None
        self._archive: bytes | None = None
        self._uploads = asyncio.Semaphore(MAX_PARALLEL_UPLOADS)

    async def send_to(self, ask: AskWorker) -> None:
        """Make a worker use the sweep's build, if there is one. The archive is sent only if the node lacks it."""
        if self._digest and not await ask("use_bundled", self._digest, None):
            async with self._uploads:
                if self._archive is None and self._stored:
                    self._archive = await asyncio.to_thread(self._stored.read_bytes)
                await ask("use_bundled", self._digest, self._archive)

    async def take(self, ask: AskWorker, pinned: Iterable[Stack]) -> None:
        """Adopt a worker's build as the sweep's, if the sweep has none yet and the pinned stacks use the image."""
        if self._digest:
            return
        digest = _bundled_digest(pinned)
        # A resumed sweep may run from cached disks of a build that this node no longer has.
        if digest is None or not await ask("use_bundled", digest, None):
            return
        self._digest = digest
        if zipfile.is_zipfile(self._cached()):
            self._archive = await asyncio.to_thread(self._cached().read_bytes)
        else:
            self._archive = await ask("pack_bundled", digest)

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
            with contextlib.suppress(OSError):  # The cache may be on another disk.
                for older in cached.parent.glob("*.zip"):
                    older.unlink()
                cached.parent.mkdir(exist_ok=True)
                os.link(self._stored, cached)


def _bundled_digest(stacks: Iterable[Stack]) -> str | None:
    """Return the digest of the bundled image, if some stack runs that image or builds upon it."""
    for stack in stacks:
        for image in stack.images.values():
            for each in (image, *image.bases.values()):
                if each.source == BUNDLED_IMAGE:
                    return each.digest
    return None
