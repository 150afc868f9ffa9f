"""The guest's Docker Engine: images from disks, and services from Compose."""

import functools
import hashlib
import io
import json
import os
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import docker

from . import containers, machine
from .changes import transfer
from .commands import execute, file_access
from .errors import RequestRefused

PROJECT = "/scratch/project"

stands_for: dict[str, str] = {}
"""The key of the real layer behind each stand-in, by the stand-in's digest."""


@functools.cache
def client() -> docker.APIClient:
    return docker.APIClient("unix:///var/run/docker.sock", version="1.45", timeout=3600)


def shell(*argv: str) -> str:
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise RequestRefused("failed", done.stdout.strip())
    return done.stdout


def await_engine(wait: float) -> None:
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline and not os.path.exists("/run/dockerd.failed"):
        try:
            client().ping()
        except OSError:
            time.sleep(0.5)
        else:
            # Once here, so that no later snapshot has to read these programs from the disk.
            shell("docker-compose", "version")
            return
    raise RequestRefused("failed", "Docker did not start: " + Path("/run/dockerd.log").read_text())


def add_image(name: str, config: dict[str, Any], layers: list[dict[str, Any]]) -> None:
    """Register an image whose layers are disks, with no copying.

    Docker loads an image with the real config and a tiny stand-in for each layer. Each disk is then mounted
    over the folder that Docker made for its stand-in.
    """
    steps = []
    for layer in layers:
        steps.append((layer["id"], layer["lun"], None))
        if layer["links"]:
            steps.append((layer["id"] + "-links", None, layer["links"]))
    stand_ins = [_tar({".layer": step[0].encode()}) for step in steps]
    ids = [hashlib.sha256(data).hexdigest() for data in stand_ins]
    stands_for.update((f"sha256:{id}", step[0]) for id, step in zip(ids, steps, strict=True))
    config = {**config, "history": [], "rootfs": {"type": "layers", "diff_ids": [f"sha256:{i}" for i in ids]}}
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": ids}]
    members = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    for status in client().load_image(_tar(members | dict(zip(ids, stand_ins, strict=True)))) or []:
        if "error" in status:
            raise RequestRefused("failed", status["error"])

    folders = layer_folders(name)
    for depth, (folder, (_, lun, links)) in enumerate(zip(folders, steps, strict=True)):
        if not os.path.exists(f"{folder}/.layer"):
            continue  # shared with an image that was added before
        os.unlink(f"{folder}/.layer")
        if links:
            _link(links, folders[:depth], folder)
        else:
            shell("mount", "-t", "squashfs", "-o", "ro", machine.disk(lun), folder)


def layer_folders(image: str) -> list[str]:
    """The folders of an image's layers, lowest first."""
    data = client().inspect_image(image)["GraphDriver"]["Data"]
    return [*reversed([path for path in data.get("LowerDir", "").split(":") if path]), data["UpperDir"]]


def _link(links: dict[str, str], lower: list[str], upper: str) -> None:
    """Make a layer's hard links to files of lower layers, which its own disk cannot hold."""
    with tempfile.TemporaryDirectory(dir="/scratch/docker/tmp") as work:  # overlayfs wants it on the same mount
        # Short names: the kernel takes one page of mount options.
        for depth, folder in enumerate(lower):
            os.symlink(folder, f"{work}/{depth}")
        lowerdir = ":".join(f"{work}/{depth}" for depth in reversed(range(len(lower))))
        os.mkdir(merged := f"{work}/merged")
        os.mkdir(f"{work}/work")
        shell(
            "mount",
            "-t",
            "overlay",
            "-o",
            f"lowerdir={lowerdir},upperdir={upper},workdir={work}/work",
            "-",
            merged,
        )
        try:
            for path, target in links.items():
                Path(merged, path).unlink(missing_ok=True)
                os.link(f"{merged}/{target}", f"{merged}/{path}", follow_symlinks=False)
        finally:
            shell("umount", merged)


def _tar(members: dict[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


def unpack(lun: int) -> None:
    """Unpack the task's files, which arrive as a tar archive on a disk."""
    os.makedirs(PROJECT, exist_ok=True)
    shell("tar", "-xf", machine.disk(lun), "-C", PROJECT)


def up(compose: dict[str, Any], wait: int, networked: bool) -> dict[str, Any]:
    """Start the services, wait for their health checks, and name those that are running."""
    os.makedirs(PROJECT, exist_ok=True)
    Path("/scratch/compose.json").write_text(json.dumps(compose))
    command = [
        "docker-compose",
        "--ansi=never",
        "--progress=quiet",
        "-p",
        "sandbox",
        "-f",
        "/scratch/compose.json",
    ]
    shell(*command, "up", "--detach", "--pull=never", "--no-build")
    # Compose's own --wait fails when a service that only sets something up exits with 0.
    deadline = time.monotonic() + wait
    while waiting := [service for service, info in _services().items() if not _ready(service, info)]:
        if time.monotonic() > deadline:
            raise RequestRefused("failed", f"not healthy after {wait} s: {', '.join(waiting)}")
        time.sleep(0.5)

    running = [(service, info) for service, info in _services().items() if info["State"]["Running"]]
    for service, info in running:
        containers.attach(service, functools.partial(client().inspect_container, info["Id"]), networked)
        _warm(service)
        transfer.note_for_snapshot(service)
    return {"services": [service for service, _ in running]}


def _services() -> dict[str, dict[str, Any]]:
    found = (client().inspect_container(container["Id"]) for container in client().containers(all=True))
    return {info["Config"]["Labels"]["com.docker.compose.service"]: info for info in found}


def _ready(service: str, info: dict[str, Any]) -> bool:
    state = info["State"]
    if state["Restarting"]:
        return False
    if not state["Running"] and state["ExitCode"] != 0:
        log = client().logs(info["Id"], tail=20).decode(errors="replace")
        raise RequestRefused("failed", f"service {service} exited with status {state['ExitCode']}: {log}")
    health = state.get("Health", {}) if state["Running"] else {}
    if health.get("Status") == "unhealthy":
        raise RequestRefused("failed", f"service {service} is unhealthy: {health['Log'][-1]['Output']}")
    return health.get("Status") != "starting"


def _warm(service: str) -> None:
    """Put helpers and common programs into the snapshot, where every clone shares them."""
    python = ["python3", "-ISB", "-c", "import ast, collections, functools, json, re, traceback, typing"]
    for user, argv in [("root", ["sh", "-c", ":"]), (None, ["bash", "-c", ":"]), (None, python)]:
        try:
            execute.run(service, argv, user=user, timeout=60, limit=1024)
            file_access.read(service, "/etc/hostname", user, limit=1024)
        except RequestRefused:
            continue  # an image need not have a root user or these programs
