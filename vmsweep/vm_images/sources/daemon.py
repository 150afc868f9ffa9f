"""Read an image from the local Docker daemon."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from vmsweep.common.errors import Unavailable
from vmsweep.vm_images.cache import entries
from vmsweep.vm_images.sources import oci
from vmsweep.vm_images.sources.archive import Archive


def _client() -> Any:
    import docker

    return contextlib.closing(docker.from_env(timeout=600).api)


def inspect(name: str) -> dict[str, Any] | None:
    """Describe an image. Return None if there is no daemon to ask, or it has no such image."""
    import docker.errors

    # The client reads the logins in config.json as it starts, and a damaged one raises one of the last three.
    failures = docker.errors.DockerException, OSError, ValueError, TypeError, AttributeError
    with contextlib.suppress(*failures), _client() as client:
        return dict(client.inspect_image(name))
    return None


async def look_up(name: str) -> dict[str, Any] | None:
    """Do what `inspect` does, without blocking the event loop."""
    return await asyncio.to_thread(inspect, name)


class Daemon:
    """This is the `oci.LayerSource` for one image in the daemon. Closing it frees the saved copy of the image."""

    def __init__(self, image_id: str) -> None:
        self._id = image_id
        self._saving = asyncio.Lock()
        self._saved: Archive | None = None
        self._owned = contextlib.ExitStack()

    async def manifest(self) -> oci.ImageManifest:
        if (info := await look_up(self._id)) is None:
            raise Unavailable(f"The local Docker daemon no longer has the image {self._id}.")
        layers = info["RootFS"].get("Layers", [])
        config = {"architecture": info["Architecture"], "os": info["Os"], "config": info["Config"]}
        return oci.assemble(self._id, self._id, json.dumps(config | {"rootfs": {"diff_ids": layers}}).encode(), layers)

    async def fetch(self, layer: oci.Layer, target: Path) -> None:
        # The daemon gives whole images only, so it is asked once, and only if some layer is missing.
        async with self._saving:
            if self._saved is None:
                file = self._owned.enter_context(tempfile.TemporaryFile(dir=entries.root(), buffering=0))  # noqa: SIM115
                await asyncio.to_thread(self._save, file)
                self._saved = Archive(Path(f"/proc/self/fd/{file.fileno()}"))
        saved = await self._saved.manifest()
        await self._saved.fetch(next(each for each in saved.layers if each.diff_id == layer.diff_id), target)

    def _save(self, file: Any) -> None:
        with _client() as client:
            file.writelines(client.get_image(self._id))

    def close(self) -> None:
        self._owned.close()
