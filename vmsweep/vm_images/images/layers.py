"""Convert an image layer to a read-only disk, by running `layer_to_disk.py` in the jail."""

import asyncio
import json
import shutil
from pathlib import Path
from typing import Any

from vmsweep.common.hashing import fingerprint
from vmsweep.vm_images import jail

MAX_LAYER_BYTES = 64 << 30
MAX_SECONDS = 3600
MAX_REPORT_BYTES = 64 << 20
_SCRIPT = Path(__file__).with_name("layer_to_disk.py").read_text()
VERSION = fingerprint(_SCRIPT)[:8]
"""This is in the cache key of every converted disk, and of every image that was built on one.

A change to the script therefore replaces them all, in the shared cache too, along with the snapshots that use them.
"""


async def convert(layer: Path, folder: Path) -> dict[str, Any]:
    """Write `folder`/disk from a tar archive, which may be compressed. The archive is opened only in the jail.

    The result holds the layer's uncompressed digest as `diff_id`, and its hard links to lower layers as `links`.
    """
    layer.chmod(0o644)
    with (
        jail.scratch_file(folder) as plain,
        jail.scratch_file(folder) as disk,
        jail.scratch_file(folder) as out,
    ):
        fds = [plain.fileno(), disk.fileno()]
        await jail.run(
            ["python3", "-I", "-c", _SCRIPT, "/in/layer", *(f"/proc/self/fd/{fd}" for fd in fds)],
            files={"layer": layer},
            fds=fds,
            stdout=out,
            max_file_bytes=MAX_LAYER_BYTES,
            seconds=MAX_SECONDS,
        )
        plain.truncate(0)
        await asyncio.to_thread(shutil.copyfile, f"/proc/self/fd/{disk.fileno()}", folder / "disk")
        out.seek(0)
        facts: dict[str, Any] = json.loads(out.read(MAX_REPORT_BYTES))
        return facts
