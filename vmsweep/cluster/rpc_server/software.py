"""Install a sweep's Python packages and its files.

There are two virtual environments. A large one has vmsweep's dependencies, and serves while their versions stand. A
small one, over it, has vmsweep itself and what the task needs.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypedDict

from . import blobs, node_paths, runs
from .wire import RpcRefused

FILES = "/var/tmp/vmsweep-files-"
"""The start of a path that is the same on every node, whoever its user is."""
VERSIONS = ("3.14", "3.13", "3.12", "3.11")
_PROBE = """
import importlib.metadata as m, json, sys
found = {d.name: d.version for d in reversed(list(m.distributions()))}
print(json.dumps([found, [p for p in sys.path if p.endswith("-packages")], "%d.%d" % sys.version_info[:2]]))
"""


class Bundle(TypedDict):
    pins: list[str]
    """vmsweep's dependencies."""
    extras: list[str]
    """The task's, which need nothing further."""
    lacking: list[str]
    """What either needs only on Linux, and the client therefore has no version of."""
    requirements: dict[str, str]
    """Paths of pip's files, each with a digest of all that it depends on."""
    packages: blobs.BlobListing
    """Of the distributions that are on no index."""
    root: str | None
    files: blobs.BlobListing


class _Python(NamedTuple):
    versions: dict[str, str]
    sites: list[str]
    version: str


def pythons() -> dict[str, str]:
    """Those that can make an environment, by version."""
    found: dict[str, str] = {}
    for version in VERSIONS:
        patterns = [f".pyenv/versions/{version}.*/bin/python", f".local/share/uv/python/cpython-{version}.*/bin/python"]
        own = [str(path) for pattern in patterns for path in sorted(node_paths.home().glob(pattern))]
        for path in filter(None, [shutil.which(f"python{version}"), *own]):
            try:
                node_paths.run("", [path, "-I", "-c", "import ensurepip, sqlite3, ssl"])
                found.setdefault(version, path)
            except (RpcRefused, OSError):
                continue
    return found


def install(kit: Bundle, python: str | None) -> str:
    """Returns the interpreter that has it all. Everything stays for as long as this process lives."""
    python = python or sys.executable
    with node_paths.alone():
        if kit["root"]:
            _ensure(Path(kit["root"]), lambda root: blobs.lay_out(kit["files"], root))
        given = _probe(python)
        if not _has(given, kit["pins"]):
            base = _environment([given.version, kit["pins"]], lambda path: _base(python, kit, path))
            given = _probe(base / "bin/python")
        for site in map(Path, given.sites):
            if site.is_relative_to(node_paths.kept("envs")):
                node_paths.hold(site.parents[2])
        parts = [
            given.sites,
            kit["pins"],
            kit["extras"],
            kit["lacking"],
            sorted(kit["requirements"].values()),
            kit["packages"],
        ]
        overlay = _environment(parts, lambda path: _overlay(python, given, kit, path))
        _prune()
    return str(overlay / "bin/python")


def hold(root: str | None) -> None:
    """For a process that outlives the one that installed them."""
    for site in map(Path, sys.path):
        if site.name == "site-packages" and (site.parents[2] / ".ready").exists():
            node_paths.hold(site.parents[2])
    if root:
        node_paths.hold(Path(root))


def _probe(python: str | Path) -> _Python:
    return _Python(*json.loads(node_paths.run(str(python), [python, "-I", "-c", _PROBE])))


def _has(python: _Python, pins: list[str]) -> bool:
    def plain(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    versions = {plain(name): version for name, version in python.versions.items() if name}
    wanted = (pin.partition("==") for pin in pins)
    return all(versions.get(name, "").partition("+")[0] == version for name, _, version in wanted)


def _environment(identity: object, build: Callable[[Path], None]) -> Path:
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    return _ensure(node_paths.kept("envs") / name, build)


def _ensure(path: Path, build: Callable[[Path], None]) -> Path:
    """Built where it is to stay, since an environment cannot be moved."""
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise RpcRefused(f"{path} belongs to another user. Have it removed.")
    if not (path / ".ready").exists():
        shutil.rmtree(path)
        path.mkdir(mode=0o700)
        build(path)
        (path / ".ready").touch()
    node_paths.hold(path)
    return path


def _base(python: str, kit: Bundle, path: Path) -> None:
    node_paths.run("Making a Python environment", [python, "-m", "venv", path])
    try:
        _pip("vmsweep's dependencies", path, kit["pins"])
    except RpcRefused as error:
        raise RpcRefused(
            f"{error}\nThe node needs to reach a package index. If a version does not exist for its Python, "
            "give it the Python that your machine has, and run `vmsweep cluster up` again."
        ) from None


def _overlay(python: str, base: _Python, kit: Bundle, path: Path) -> None:
    bare = [] if kit["extras"] or kit["lacking"] or kit["requirements"] else ["--without-pip"]
    node_paths.run("Making a Python environment", [python, "-m", "venv", *bare, path])
    site = path / f"lib/python{base.version}/site-packages"
    (site / "vmsweep-base.pth").write_text("".join(f"import site; site.addsitedir({s!r})\n" for s in base.sites))
    blobs.lay_out(kit["packages"], site)
    if kit["extras"]:
        _pip("the task's packages", path, ["--no-deps", *kit["extras"]])
    pins = path / "pins.txt"
    pins.write_text("\n".join(kit["pins"] + kit["extras"]))
    if kit["lacking"]:
        _pip("the packages for Linux", path, ["--constraint", str(pins), *kit["lacking"]])
    for file in map(Path, kit["requirements"]):
        _pip(file.name, path, ["--constraint", str(pins), "--requirement", str(file)], file.parent)


def _pip(what: str, environment: Path, arguments: list[str], folder: Path | None = None) -> None:
    command = [str(environment / "bin/python"), "-m", "pip", "install", "--quiet", "--no-input"]
    node_paths.run(f"Installing {what}", [*command, "--disable-pip-version-check", *arguments], folder)


def _prune() -> None:
    roots = [path for path in Path(FILES).parent.glob(f"{Path(FILES).name}*") if path.lstat().st_uid == os.getuid()]
    node_paths.prune(roots, 3600)
    node_paths.prune(node_paths.kept("envs").iterdir(), 30 * node_paths.DAY)
    if not runs.any_running():  # a driver gives them to each new node
        blobs.prune()
