"""Find what nodes must install to have this machine's vmsweep, and the other distributions that a task uses."""

import functools
import importlib.util
import json
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vmsweep.cluster.rpc_server.software import Bundle
from vmsweep.cluster.transport.upload import Contents
from vmsweep.common.errors import InputError

_NODE = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
_NOT_COPIED = ("RECORD", "direct_url.json")  # they tell of this machine


def kit(modules: Iterable[str] = ()) -> tuple[Bundle, Contents]:
    """With the distributions of these top-level modules, and with no files."""
    own = _closure(["vmsweep"])
    providers = _providers() if (wanted := set(modules) - sys.stdlib_module_names) else {}
    needed = _closure(name for module in wanted for name in providers.get(module, ()))
    others = needed.keys() - own.keys() - {"pip"}
    contents = Contents()
    here = (sorted(_installed().keys() & names) for names in (own, others))
    pins, extras = ([pin for name in names if (pin := _pin(name, contents))] for names in here)
    lacking = sorted(text for name, text in (own | needed).items() if name not in _installed())
    return Bundle(
        pins=pins, extras=extras, lacking=lacking, requirements={}, packages=contents.listing, root=None, files={}
    ), contents


@functools.cache
def _installed() -> dict[str, metadata.Distribution]:
    return {canonicalize_name(each.name): each for each in reversed(list(metadata.distributions())) if each.name}


def _closure(names: Iterable[str]) -> dict[str, str]:
    """As a node needs it, which may be more than is installed here. Each has a requirement that asks for it."""
    asked: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    waiting: list[tuple[str, str]] = [(canonicalize_name(name), "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for needed in map(Requirement, (name in _installed() and _installed()[name].requires) or []):
            if needed.url and canonicalize_name(needed.name) not in _installed():
                continue  # the user has done without it
            if not needed.marker or needed.marker.evaluate(_NODE | {"extra": extra}):
                needed.marker = None
                asked[canonicalize_name(needed.name)] = str(needed)
                waiting += [(canonicalize_name(needed.name), each) for each in ("", *needed.extras)]
    return {name: asked.get(name, name) for name, _ in seen}


def is_named_for_keys(path: Path) -> bool:
    return any(name.endswith(".env") or name.startswith(".env") for name in (path.name, path.resolve().name))


def _pin(name: str, contents: Contents) -> str | None:
    """One that is on no index is copied instead."""
    found = _installed()[name]
    by_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    if name != "vmsweep" and (by_conda or not found.read_text("direct_url.json")):
        return f"{name}=={found.version.partition('+')[0]}"
    for inside, path in _files(found):
        hidden = any(part.startswith(".") or part == "__pycache__" for part in inside.parts)
        if hidden or path.name in _NOT_COPIED or is_named_for_keys(path):
            continue
        if path.suffix in (".so", ".dylib") and sys.platform != "linux":
            raise InputError(f"{name} is compiled for this machine, and is on no index. Install a released version.")
        contents.add(str(inside), path)
    return None


def _files(found: metadata.Distribution) -> Iterator[tuple[Path, Path]]:
    editable = _project(found) is not None
    for file in found.files or []:
        if not editable or file.parts[0].endswith(".dist-info"):
            yield Path(file), Path(str(found.locate_file(file)))
    for module in _modules(found) if editable else []:
        spec = importlib.util.find_spec(module)
        assert spec
        for top in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            yield from ((path.relative_to(top.parent), path) for path in [top, *top.rglob("*")] if path.is_file())


def _project(found: metadata.Distribution) -> Path | None:
    """The folder of one that is installed as editable."""
    origin = json.loads(found.read_text("direct_url.json") or "{}")
    return Path(unquote(urlparse(origin["url"]).path)) if origin.get("dir_info", {}).get("editable") else None


def _modules(editable: metadata.Distribution) -> list[str]:
    """Its metadata need not name them."""
    named = (editable.read_text("top_level.txt") or canonicalize_name(editable.name).replace("-", "_")).split()
    if found := [name for name in named if name.isidentifier() and importlib.util.find_spec(name)]:
        return found
    project = _project(editable) or Path()
    packages = [*project.glob("*/__init__.py"), *project.glob("src/*/__init__.py")]
    return [path.parent.name for path in packages if path.parent.name in sys.modules]


def _providers() -> dict[str, list[str]]:
    found = {module: list(names) for module, names in metadata.packages_distributions().items()}
    for name, each in _installed().items():
        found |= {module: [name] for module in (_modules(each) if _project(each) else [])}
    return found
