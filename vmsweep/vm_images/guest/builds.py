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
_folders: list[str] = []


def build(
    payload: bytes, args: dict[str, str], target: str | None, bases: dict[str, str], networked: bool
) -> tuple[dict[str, Any], bytes]:
    """`payload` is the Dockerfile. Returns the image's layers and its config."""
    os.makedirs(engine.PROJECT, exist_ok=True)
    Path("/scratch/Dockerfile").write_bytes(payload)
    if networked:
        interception.catch(os.getpid())
    command = ["docker", "buildx", "build", "--progress=plain", "--provenance=false"]
    command += ["--network=host" if networked else "--network=none"]
    command += [f"--build-arg={name}={value}" for name, value in args.items()]
    command += [f"--build-context={name}=docker-image://{loaded}" for name, loaded in bases.items()]
    command += [f"--target={target}"] if target else []
    engine.shell(*command, "--tag", TAG, "--file", "/scratch/Dockerfile", engine.PROJECT)

    image = engine.client().inspect_image(TAG)
    layers = []
    for digest, folder in zip(image["RootFS"]["Layers"], engine.layer_folders(TAG), strict=True):
        known = engine.stands_for.get(digest)
        if not (known and known.endswith("-links")):
            layers.append(known)
            _folders.append(folder)
    config = Path("/scratch/docker/image/overlay2/imagedb/content", *image["Id"].split(":")).read_bytes()
    return {"layers": layers}, config


def export(layer: int, size: int) -> tuple[dict[str, Any], bytes]:
    """The next piece of a layer's tar archive, empty at its end. `docker save` cannot read stand-in layers."""
    if layer not in _exports:
        command = ["tar", "-c", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", _folders[layer], "."]
        _exports[layer] = subprocess.Popen(command, stdout=subprocess.PIPE)
    tar = _exports[layer]
    assert tar.stdout is not None
    piece = tar.stdout.read(size)
    if not piece and tar.wait():
        raise RequestRefused("failed", f"tar ended with status {tar.returncode}")
    return {}, piece
