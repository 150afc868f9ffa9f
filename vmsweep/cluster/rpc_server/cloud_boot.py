"""Set up a cloud node from the archive that holds this program, and become its `vmsweep.cluster.aws.on_node.main`."""

import json
import os
import shutil
import sys
import zipfile

from . import blobs, node_paths, nodes, software
from .wire import RpcRefused

NODE = "cloud"


def main(archive_path: str, role: str) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        given = json.loads(archive.read("node.json"))
        for digest in blobs.missing(sorted(blobs.digests(given["kit"]["packages"]))):
            blobs.put([(digest, 0, archive.read(f"blobs/{digest}"), True)])
    try:
        python = software.install(given.pop("kit"), None)
    except RpcRefused as error:
        sys.exit(str(error))
    shutil.rmtree(folder := nodes.folder(NODE), ignore_errors=True)
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(given | {"python": python, "role": role}))
    os.set_inheritable(node_paths.hold(folder), True)
    os.execv(python, [python, "-P", "-m", "vmsweep.cluster.aws.on_node.main", str(folder)])
