"""Install vmsweep on a cloud machine that has just booted, and then run the node's main module.

The machine's boot script runs this from a zip archive. The archive also holds the packages to install, and `node.json`,
which has the node's settings and names that module.
"""

import json
import os
import shutil
import sys
import zipfile

from . import blobs, node_paths, nodes, software
from .wire import RpcRefused

NODE = "cloud"
"""A cloud machine belongs to one cluster, so its node folder always has this name."""


def main(archive_path: str, role: str) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        settings = json.loads(archive.read("node.json"))
        for digest in blobs.missing(sorted(blobs.digests(settings["bundle"]["packages"]))):
            blobs.put([blobs.BlobPiece(digest, offset=0, data=archive.read(f"blobs/{digest}"), is_last=True)])
    try:
        python = software.install(settings.pop("bundle"), None)
    except RpcRefused as error:
        sys.exit(str(error))
    folder = nodes.folder(NODE)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(settings | {"python": python, "role": role}))
    os.set_inheritable(node_paths.hold(folder), True)
    os.execv(python, [python, "-P", "-m", settings["main_module"], str(folder)])
