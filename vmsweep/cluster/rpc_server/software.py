"""Install a sweep's Python packages and its files on a node.

There are two virtual environments. The large base has vmsweep's dependencies, and is reused while their versions stay
the same. The small overlay sees the base's packages, and adds vmsweep itself and what the task needs.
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

FILES_PREFIX = "/var/tmp/vmsweep-files-"
"""A sweep's files go in a folder whose path starts with this, and is the same on every node whoever its user is."""
KEEP_FILES_SECONDS = 3600
VERSIONS = ("3.14", "3.13", "3.12", "3.11")
_PROBE = """
import importlib.metadata as m, json, sys
found = {d.name: d.version for d in reversed(list(m.distributions()))}
print(json.dumps([found, [p for p in sys.path if p.endswith("-packages")], "%d.%d" % sys.version_info[:2]]))
"""


class Bundle(TypedDict):
    """Everything that a node must install to run a sweep."""

    pins: list[str]
    """These are the exact versions of vmsweep's dependencies."""
    extras: list[str]
    """These are the exact versions of the task's further packages, with all their dependencies."""
    lacking: list[str]
    """These requirements apply only on Linux, so the client has no installed version to pin."""
    requirements: dict[str, str]
    """This maps the path of each requirements file to a digest of all that the file depends on."""
    packages: blobs.BlobListing
    """These are the files of the distributions that are on no package index."""
    root: str | None
    """The sweep's own files are laid out below this folder."""
    files: blobs.BlobListing


class _PythonInfo(NamedTuple):
    versions: dict[str, str]
    sites: list[str]
    version: str


def pythons() -> dict[str, str]:
    """Find the interpreters that can make a virtual environment, and return their paths by version."""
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


def install(bundle: Bundle, python: str | None) -> str:
    """Install a bundle, and return the interpreter that has it. Nothing of it is pruned while this process lives."""
    python = python or sys.executable
    with node_paths.install_lock():
        if bundle["root"]:
            _ensure(Path(bundle["root"]), lambda root: blobs.lay_out(bundle["files"], root))
        base = _probe(python)
        if not _has_pins(base, bundle["pins"]):
            base_path = _environment([base.version, bundle["pins"]], lambda path: _build_base(python, bundle, path))
            base = _probe(base_path / "bin/python")
        # The base may itself be one of our environments, which must not be pruned.
        for site in map(Path, base.sites):
            if site.is_relative_to(node_paths.kept("envs")):
                node_paths.hold(site.parents[2])
        identity = [
            base.sites,
            bundle["pins"],
            bundle["extras"],
            bundle["lacking"],
            sorted(bundle["requirements"].values()),
            bundle["packages"],
        ]
        overlay = _environment(identity, lambda path: _build_overlay(python, base, bundle, path))
        _prune()
    return str(overlay / "bin/python")


def hold(root: str | None) -> None:
    """Keep this process's environments, and the sweep's files in `root`, from being pruned.

    A process calls this if it outlives the RPC server that installed them.
    """
    for site in map(Path, sys.path):
        if site.name == "site-packages" and (site.parents[2] / ".ready").exists():
            node_paths.hold(site.parents[2])
    if root:
        node_paths.hold(Path(root))


def _probe(python: str | Path) -> _PythonInfo:
    return _PythonInfo(*json.loads(node_paths.run(str(python), [python, "-I", "-c", _PROBE])))


def _has_pins(python: _PythonInfo, pins: list[str]) -> bool:
    """Tell whether an interpreter already has exactly these versions."""

    def plain(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    versions = {plain(name): version for name, version in python.versions.items() if name}
    wanted = (pin.partition("==") for pin in pins)
    return all(versions.get(name, "").partition("+")[0] == version for name, _, version in wanted)


def _environment(identity: object, build: Callable[[Path], None]) -> Path:
    """Return the environment that is named by a hash of `identity`, and build it if it is missing."""
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    return _ensure(node_paths.kept("envs") / name, build)


def _ensure(path: Path, build: Callable[[Path], None]) -> Path:
    """Build a folder unless it is complete, and hold it. It is built in place, since an environment cannot be moved."""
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


def _build_base(python: str, bundle: Bundle, path: Path) -> None:
    node_paths.run("Making a Python environment", [python, "-m", "venv", path])
    try:
        _pip("vmsweep's dependencies", path, bundle["pins"])
    except RpcRefused as error:
        raise RpcRefused(
            f"{error}\nThe node needs to reach a package index. If a version does not exist for its Python, "
            "give it the Python that your machine has, and run `vmsweep cluster up` again."
        ) from None


def _build_overlay(python: str, base: _PythonInfo, bundle: Bundle, path: Path) -> None:
    needs_pip = bundle["extras"] or bundle["lacking"] or bundle["requirements"]
    flags = [] if needs_pip else ["--without-pip"]
    node_paths.run("Making a Python environment", [python, "-m", "venv", *flags, path])
    site = path / f"lib/python{base.version}/site-packages"
    (site / "vmsweep-base.pth").write_text("".join(f"import site; site.addsitedir({s!r})\n" for s in base.sites))
    blobs.lay_out(bundle["packages"], site)
    if bundle["extras"]:
        _pip("the task's packages", path, ["--no-deps", *bundle["extras"]])
    pins = path / "pins.txt"
    pins.write_text("\n".join(bundle["pins"] + bundle["extras"]))
    if bundle["lacking"]:
        _pip("the packages for Linux", path, ["--constraint", str(pins), *bundle["lacking"]])
    for file in map(Path, bundle["requirements"]):
        _pip(file.name, path, ["--constraint", str(pins), "--requirement", str(file)], file.parent)


def _pip(what: str, environment: Path, arguments: list[str], folder: Path | None = None) -> None:
    command = [str(environment / "bin/python"), "-m", "pip", "install", "--quiet", "--no-input"]
    node_paths.run(f"Installing {what}", [*command, "--disable-pip-version-check", *arguments], folder)


def _prune() -> None:
    roots = [
        path
        for path in Path(FILES_PREFIX).parent.glob(f"{Path(FILES_PREFIX).name}*")
        if path.lstat().st_uid == os.getuid()
    ]
    node_paths.prune(roots, KEEP_FILES_SECONDS)
    node_paths.prune(node_paths.kept("envs").iterdir(), node_paths.KEEP_SECONDS)
    if not runs.any_running():  # A running driver sends the blobs to each new node.
        blobs.prune()
