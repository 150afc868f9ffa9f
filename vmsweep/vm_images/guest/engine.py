"""Drive the guest's Docker Engine: register images whose layers are disks, and start services with Compose."""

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
from .resources import daemons, limits

PROJECT = "/scratch/project"
LINKS_SUFFIX = "-links"
"""This ends the key of an extra layer that holds only another layer's hard links to lower layers."""

layer_keys: dict[str, str] = {}
"""This maps the digest of each stand-in layer to the key of the real layer that is mounted over it."""


@functools.cache
def client() -> docker.APIClient:
    return docker.APIClient("unix:///var/run/docker.sock", version="1.45", timeout=3600)


def run_program(*argv: str) -> str:
    """Run one of the guest's own programs and return its output. Refuse the request if the program fails."""
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise RequestRefused("failed", done.stdout.strip())
    return done.stdout


def await_engine(wait: float) -> None:
    """Wait up to `wait` seconds for Docker to answer."""
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline and not os.path.exists("/run/dockerd.failed"):
        try:
            client().ping()
        except OSError:
            time.sleep(0.5)
        else:
            # Run Compose once now, so that no later snapshot has to read it from the disk.
            run_program("docker-compose", "version")
            return
    raise RequestRefused("failed", "Docker did not start: " + Path("/run/dockerd.log").read_text())


def add_image(name: str, config: dict[str, Any], layers: list[dict[str, Any]]) -> None:
    """Register an image whose layers are disks, with no copying.

    Docker loads an image with the real config and a tiny stand-in for each layer. Each disk is then mounted
    over the folder that Docker made for its stand-in.
    """
    parts = []  # Each part has a key, and either a disk's LUN or hard links to make.
    for layer in layers:
        parts.append((layer["id"], layer["lun"], None))
        if layer["links"]:
            parts.append((layer["id"] + LINKS_SUFFIX, None, layer["links"]))
    keys = [key for key, _, _ in parts]
    stand_ins = [_tar({".layer": key.encode()}) for key in keys]
    ids = [hashlib.sha256(data).hexdigest() for data in stand_ins]
    diff_ids = [f"sha256:{layer_id}" for layer_id in ids]
    layer_keys.update(zip(diff_ids, keys, strict=True))
    config = {**config, "history": [], "rootfs": {"type": "layers", "diff_ids": diff_ids}}
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": ids}]
    members = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    for status in client().load_image(_tar(members | dict(zip(ids, stand_ins, strict=True)))) or []:
        if "error" in status:
            raise RequestRefused("failed", status["error"])

    folders = layer_folders(name)
    for depth, (folder, (_, lun, links)) in enumerate(zip(folders, parts, strict=True)):
        if not os.path.exists(f"{folder}/.layer"):
            continue  # An image that was added earlier shares this layer.
        os.unlink(f"{folder}/.layer")
        if links:
            _make_hard_links(links, folders[:depth], folder)
        else:
            run_program("mount", "-t", "squashfs", "-o", "ro", machine.disk(lun), folder)


def layer_folders(image: str) -> list[str]:
    """Return the folders of an image's layers, lowest first."""
    data = client().inspect_image(image)["GraphDriver"]["Data"]
    lower = [path for path in data.get("LowerDir", "").split(":") if path]
    return [*reversed(lower), data["UpperDir"]]


def _make_hard_links(links: dict[str, str], lower: list[str], upper: str) -> None:
    """Make a layer's hard links to files of lower layers, which its own disk cannot hold."""
    # overlayfs needs its work folder to be on the same mount as the upper folder.
    with tempfile.TemporaryDirectory(dir="/scratch/docker/tmp") as work:
        # The lower folders get short names, because the kernel takes only one page of mount options.
        for depth, folder in enumerate(lower):
            os.symlink(folder, f"{work}/{depth}")
        lowerdir = ":".join(f"{work}/{depth}" for depth in reversed(range(len(lower))))
        merged = f"{work}/merged"
        os.mkdir(merged)
        os.mkdir(f"{work}/work")
        options = f"lowerdir={lowerdir},upperdir={upper},workdir={work}/work"
        run_program("mount", "-t", "overlay", "-o", options, "-", merged)
        try:
            for path, target in links.items():
                Path(merged, path).unlink(missing_ok=True)
                os.link(f"{merged}/{target}", f"{merged}/{path}", follow_symlinks=False)
        finally:
            run_program("umount", merged)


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
    run_program("tar", "-xf", machine.disk(lun), "-C", PROJECT)


def mount_data(lun: int | None, path: str, writable: bool) -> None:
    """Make the one file or folder on a disk appear at `path`. With no disk, `path` becomes an empty folder."""
    if lun is None:
        os.makedirs(path)
        return
    point = os.path.dirname(path)
    os.makedirs(point)
    run_program("mount", "-t", "squashfs", "-o", "ro", machine.disk(lun), point)
    if writable:
        os.mkdir(f"{point}.upper")
        os.mkdir(f"{point}.work")
        # `redirect_dir` lets a folder be renamed, and `xino` keeps the inode numbers by which changes are found.
        options = f"lowerdir={point},upperdir={point}.upper,workdir={point}.work,redirect_dir=on,xino=on"
        run_program("mount", "-t", "overlay", "-o", options, "-", point)


def up(compose: dict[str, Any], wait: int, networked: bool, processes: int) -> dict[str, Any]:
    """Start the services, wait for their health checks, and name those that are running."""
    limits.set_processes(processes)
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
    run_program(*command, "up", "--detach", "--pull=never", "--no-build")
    # Compose's own --wait fails when a service that only sets something up exits with 0.
    deadline = time.monotonic() + wait
    while waiting := [service for service, info in _services().items() if not _is_ready(service, info)]:
        if time.monotonic() > deadline:
            raise RequestRefused("failed", f"not healthy after {wait} s: {', '.join(waiting)}")
        time.sleep(0.5)

    running = [(service, info) for service, info in _services().items() if info["State"]["Running"]]
    for service, info in running:
        containers.attach(service, functools.partial(client().inspect_container, info["Id"]), networked)
        _warm_up(service)
        transfer.note_for_snapshot(service)
    daemons.stop_if_unneeded([info for _, info in running])
    return {"services": [service for service, _ in running]}


def _services() -> dict[str, dict[str, Any]]:
    """Return Docker's description of each service's container, by the service's name."""
    found = (client().inspect_container(container["Id"]) for container in client().containers(all=True))
    return {info["Config"]["Labels"]["com.docker.compose.service"]: info for info in found}


def _is_ready(service: str, info: dict[str, Any]) -> bool:
    """Tell whether a service has finished starting. Refuse the request if it has failed or is unhealthy."""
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


def _warm_up(service: str) -> None:
    """Start helpers and common programs once, so that they are in the snapshot and every clone shares them."""
    python = ["python3", "-ISB", "-c", "import ast, collections, functools, json, re, traceback, typing"]
    for user, argv in [("root", ["sh", "-c", ":"]), (None, ["bash", "-c", ":"]), (None, python)]:
        try:
            execute.run(service, argv, user=user, timeout=60, limit=1024)
            file_access.read(service, "/etc/hostname", user, limit=1024)
        except RequestRefused:
            continue  # An image need not have a root user or these programs.
