"""Describe the changed files that could stand in for a part of the system. The host decides what they mean."""

import contextlib
import filecmp
import functools
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import package_records
from .container_tree import ContainerTree
from .layer_changes import TooLarge

MAX_SEARCHED_BYTES = 1 << 20
_LIBRARY_FOLDERS = ["/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/lib"]
_MODULE = re.compile(r"(\w+)(\.py|\.pyc|(\.[\w-]+)?\.so)")
_CACHED = re.compile(r"(.*)/__pycache__/(\w+)\.[^/]*\.pyc")
_UNCHECKED_BYTECODE = b"\x01\0\0\0"  # the flags of a cache that Python uses without a look at its source


class FileSurvey:
    def __init__(
        self, tree: ContainerTree, parts: Sequence[tuple[str, str]], since_ns: int, path_variable: str
    ) -> None:
        """Each of `parts` is a root and a folder below it, which together hold every file that has been written."""
        self._tree, self._parts, self._since_ns = tree, parts, since_ns
        self._path = [tree.resolve(folder) for folder in path_variable.split(":") if folder.startswith("/")]

    def take(self, system: str, names: str, searches: Mapping[str, str], deadline: float) -> list[dict[str, Any]]:
        """List each changed file that replaces one that matches `system`, shadows one, or matches `names`.

        Each of `searches` is a pattern to look for among the lines that the file has gained.
        """
        in_system, named = re.compile(system).search, re.compile(names).search
        found, records, other_manager = [], [], False
        written = dict(self._written(deadline))
        for path, place in written.items():
            if package_records.RECORDS.search(path):
                records += [path] * self._is_new(place)
            elif package_records.OTHER_RECORDS.search(path):
                other_manager |= self._is_new(place)
        installed = package_records.Packages(self._tree, records)
        for path, place in written.items():
            if time.monotonic() > deadline:
                raise TooLarge
            on_path = os.path.dirname(path) in self._path or os.path.dirname(path).endswith("/.local/bin")
            existed = self._tree.existed(path)
            if cached := _CACHED.fullmatch(path):
                source = f"{cached[1]}/{cached[2]}.py"
                # Python writes caches by itself, but not over a sound one, and never of the unchecked sort.
                wanted = bool(in_system(path)) and source not in written and self._tree.existed(source)
                wanted = wanted and (existed or self._tree.read(path, 8)[4:] == _UNCHECKED_BYTECODE)
                shadows = source
            else:
                shadows = "" if existed else self._shadowed(path, on_path)
                wanted = bool(shadows or named(path) or (existed and (on_path or in_system(path))))
            if (wanted or path in installed.plugins) and self._is_new(place) and not self._is_as_given(path):
                facts = {"path": path, "existed": existed, "shadows": shadows, "on_path": on_path}
                facts |= {"plugin": path in installed.plugins, "other_manager": other_manager}
                found.append(facts | self._contents(path, installed, searches, written))
        return found

    def _written(self, deadline: float) -> Iterator[tuple[str, str]]:
        """Yield the path of everything but folders, with its place in the guest."""
        folders = list(self._parts)
        while folders:
            if time.monotonic() > deadline:
                raise TooLarge
            root, folder = folders.pop()
            with contextlib.suppress(OSError), os.scandir(root + folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append((root, f"{folder}/{entry.name}"))
                    else:
                        yield f"{folder}/{entry.name}", entry.path

    def _is_new(self, place: str) -> bool:
        """A container can set every time of a file but this one."""
        try:
            return os.lstat(place).st_ctime_ns > self._since_ns
        except OSError:
            return False

    def _is_as_given(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            if original := self._tree.original(path):
                now = self._tree.root + path
                mode = os.lstat(now).st_mode
                if mode == os.lstat(original).st_mode:
                    if stat.S_ISLNK(mode):
                        return os.readlink(now) == os.readlink(original)
                    return filecmp.cmp(now, original, shallow=False)
        return False

    def _shadowed(self, path: str, on_path: bool) -> str:
        """Return the image's program, library or Python module that has the same name as a new file, if any."""
        folder, name = os.path.split(path)
        if on_path or (name.startswith("lib") and ".so" in name):
            folders = self._path if on_path else _LIBRARY_FOLDERS
            return next((f"{each}/{name}" for each in folders if name in self._tree.image_files(each)), "")
        if not (module := _MODULE.fullmatch(name)):
            return ""
        folder, name = os.path.split(folder) if module[1] in ("__init__", "__main__") else (folder, module[1])
        # A folder such as /app is where programs start, so it is searched for modules even if it is a package.
        in_package = folder.count("/") > 1 and os.path.lexists(f"{self._tree.root}{folder}/__init__.py")
        if name not in self._modules or in_package:
            return ""
        return self._modules[name]

    @functools.cached_property
    def _modules(self) -> dict[str, str]:
        """Map the name of each top-level Python module of the image to its path."""
        found: dict[str, str] = {}
        for prefix in dict.fromkeys([*map(os.path.dirname, self._path), "/usr/local", "/usr"]):
            for version in self._tree.image_files(f"{prefix}/lib"):
                if version.startswith("python"):
                    for below in ("", "/lib-dynload", "/site-packages", "/dist-packages"):
                        folder = f"{prefix}/lib/{version}{below}"
                        for name in self._tree.image_files(folder):
                            if module := _MODULE.fullmatch(name) or re.fullmatch(r"(\w+)", name):
                                found.setdefault(module[1], f"{folder}/{name}")
        return found

    def _contents(
        self, path: str, installed: package_records.Packages, searches: Mapping[str, str], written: Mapping[str, str]
    ) -> dict[str, Any]:
        tree = self._tree
        target = tree.resolve(path)
        facts: dict[str, Any] = {"package": installed.origin(target), "has_original": bool(tree.original(path))}
        if target != path:
            facts |= {"target": target, "target_changed": target in written and self._is_new(written[target])}
        try:
            status = os.lstat(tree.root + target)
        except OSError:
            return facts | {"form": "missing"}
        if not stat.S_ISREG(status.st_mode):
            return facts | {"form": "special"}
        facts["executable"] = bool(status.st_mode & 0o111)
        if b"\0" in tree.read(target, 256):
            is_true = status.st_size < 1 << 17 and self._true == tree.read(target)
            return facts | {"form": "true" if is_true else "binary"}
        if facts["package"] in ("dpkg", "index"):
            return facts | {"form": "text"}
        before = set(tree.read_original(path, MAX_SEARCHED_BYTES).splitlines())
        code = [line for line in tree.read(target, MAX_SEARCHED_BYTES).splitlines() if line.lstrip()[:1] not in b"#"]
        facts["keeps_lines"] = any(line in before for line in code)
        # A bound on each line's length is one on the time that a pattern can take.
        gained = b"\n".join(line[:500] for line in code if line not in before).decode(errors="replace")
        matches = {name: re.search(pattern, gained, re.MULTILINE) for name, pattern in searches.items()}
        return facts | {"form": "text", "found": {name: match[0][:100] for name, match in matches.items() if match}}

    @functools.cached_property
    def _true(self) -> bytes:
        return self._tree.read_original("/usr/bin/true") or self._tree.read_original("/bin/true")
