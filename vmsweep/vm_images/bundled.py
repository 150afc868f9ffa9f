"""The bundled container image, built from Debian's packages as an OCI folder."""

import asyncio
from pathlib import Path
from typing import Any

from vmsweep.records.hashing import fingerprint
from vmsweep.records.stack import BUNDLED_IMAGE
from vmsweep.vm_images import cache, debian, progress
from vmsweep.vm_images.sources import oci

PACKAGES = [
    *["python3", "python-is-python3", "python3-pip", "python3-venv"],
    *["git", "bash", "curl", "ca-certificates", "adduser", "procps"],
]
# The container is thrown away, so pip may install into the system's Python.
_CUSTOMIZE = "rm /usr/lib/python3*/EXTERNALLY-MANAGED; mkdir /workspace"
_CONFIG = {
    "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"],
    "Cmd": ["tail", "-f", "/dev/null"],
    "WorkingDir": "/workspace",
}


async def layout() -> cache.Entry:
    async def build(folder: Path) -> dict[str, Any]:
        what = f"Building the image {BUNDLED_IMAGE}"
        with progress.step(what):
            await debian.bootstrap(what, PACKAGES, _CUSTOMIZE, folder / "layer.tar")
            await asyncio.to_thread(oci.write_layout, folder, _CONFIG, folder / "layer.tar")
        return {"name": BUNDLED_IMAGE}

    return await cache.obtain("bundled", fingerprint([debian.SUITE, PACKAGES, _CUSTOMIZE, _CONFIG]), build)
