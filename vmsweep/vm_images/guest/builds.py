"""Build a Dockerfile, and hand its new layers to the host."""

import os
import subprocess
from pathlib import Path
from typing import Any

from . import engine
from .errors import RequestRefused
from .network import interception

TAG = "built:latest"

_exports: dict[int, subprocess.Popen[bytes]] = {}
_layer_folders: list[str] = []


def build(
    payload: bytes, args: dict[str, str], target: str | None, bases: dict[str, str], networked: bool
) -> tuple[dict[str, Any], bytes]:
    """Build the Dockerfile in `payload`, and return the image's layers and its config.

    Each layer is given as the key of a layer that the host supplied, or as None if the build made it.
    """
    os.makedirs(engine.PROJECT, exist_ok=True)
    Path("/scratch/Dockerfile").write_bytes(payload)
    if networked:
        interception.catch(os.getpid())
    command = ["docker", "buildx", "build", "--progress=plain", "--provenance=false"]
    command += ["--network=host" if networked else "--network=none"]
    command += [f"--build-arg={name}={value}" for name, value in args.items()]
    command += [f"--build-context={name}=docker-image://{loaded}" for name, loaded in bases.items()]
    if target:
        command.append(f"--target={target}")
    engine.run_program(*command, "--tag", TAG, "--file", "/scratch/Dockerfile", engine.PROJECT)

    image = engine.client().inspect_image(TAG)
    layers = []
    for digest, folder in zip(image["RootFS"]["Layers"], engine.layer_folders(TAG), strict=True):
        key = engine.layer_keys.get(digest)
        if not (key and key.endswith(engine.LINKS_SUFFIX)):
            layers.append(key)
            _layer_folders.append(folder)
    config = Path("/scratch/docker/image/overlay2/imagedb/content", *image["Id"].split(":")).read_bytes()
    return {"layers": layers}, config


def export(layer: int, size: int) -> tuple[dict[str, Any], bytes]:
    """Return the next piece of a layer's tar archive. An empty piece marks the end.

    `docker save` cannot be used, because it cannot read the stand-in layers that `engine.add_image` registers.
    """
    if layer not in _exports:
        command = ["tar", "-c", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", _layer_folders[layer], "."]
        _exports[layer] = subprocess.Popen(command, stdout=subprocess.PIPE)
    tar = _exports[layer]
    assert tar.stdout is not None
    piece = tar.stdout.read(size)
    if not piece and tar.wait():
        raise RequestRefused("failed", f"tar ended with status {tar.returncode}")
    return {}, piece
