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
_UNCHECKED_BYTECODE = b"\x01\0\0\0"  # With these flags, Python uses a cache without looking at its source.
_BINARY_PROBE_BYTES = 256  # A file counts as binary if there is a NUL among this many bytes at its start.
_MAX_TRUE_BYTES = 1 << 17  # A larger file is not compared with the program `true`.
_MAX_LINE_BYTES = 500  # Bounding each line's length bounds the time that a pattern can take.
_MAX_MATCH_CHARACTERS = 100


class FileSurvey:
    """This surveys the files that have been written in one container since the time `since_ns`."""

    def __init__(
        self, tree: ContainerTree, parts: Sequence[tuple[str, str]], since_ns: int, path_variable: str
    ) -> None:
        """Prepare a survey of a container whose PATH is `path_variable`.

        Each of `parts` is a root and a folder below it. Together they hold every file that has been written.
        """
        self._tree = tree
        self._parts = parts
        self._since_ns = since_ns
        self._path_folders = [tree.resolve(folder) for folder in path_variable.split(":") if folder.startswith("/")]

    def take(self, system: str, names: str, searches: Mapping[str, str], deadline: float) -> list[dict[str, Any]]:
        """Describe each changed file that could stand in for a part of the system.

        Such a file replaces a program on the PATH or a file that matches the pattern `system`, shadows a file of the
        image, or matches the pattern `names`. Each of `searches` is a pattern to look for among the lines that the file
        has gained.
        """
        in_system = re.compile(system).search
        named = re.compile(names).search
        found = []
        records = []
        other_manager = False
        written = dict(self._written_files(deadline))
        for path, guest_path in written.items():
            if package_records.RECORDS.search(path):
                if self._is_new(guest_path):
                    records.append(path)
            elif package_records.OTHER_RECORDS.search(path):
                other_manager |= self._is_new(guest_path)
        installed = package_records.InstalledPackages(self._tree, records)
        for path, guest_path in written.items():
            if time.monotonic() > deadline:
                raise TooLarge
            on_path = os.path.dirname(path) in self._path_folders or os.path.dirname(path).endswith("/.local/bin")
            existed = self._tree.existed(path)
            if cached := _CACHED.fullmatch(path):
                source = f"{cached[1]}/{cached[2]}.py"
                # Python writes caches by itself, but it never overwrites a valid one or writes an unchecked one.
                wanted = bool(in_system(path)) and source not in written and self._tree.existed(source)
                wanted = wanted and (existed or self._tree.read(path, 8)[4:] == _UNCHECKED_BYTECODE)
                shadows = source
            else:
                shadows = "" if existed else self._shadowed(path, on_path)
                wanted = bool(shadows or named(path) or (existed and (on_path or in_system(path))))
            if (wanted or path in installed.plugins) and self._is_new(guest_path) and not self._is_unchanged(path):
                facts = {"path": path, "existed": existed, "shadows": shadows, "on_path": on_path}
                facts |= {"plugin": path in installed.plugins, "other_manager": other_manager}
                found.append(facts | self._describe_contents(path, installed, searches, written))
        return found

    def _written_files(self, deadline: float) -> Iterator[tuple[str, str]]:
        """Yield the path of everything but folders, as the container sees it and as the guest sees it."""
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

    def _is_new(self, guest_path: str) -> bool:
        """Tell whether a file has changed since `since_ns`. The ctime is the one time that a container cannot set."""
        try:
            return os.lstat(guest_path).st_ctime_ns > self._since_ns
        except OSError:
            return False

    def _is_unchanged(self, path: str) -> bool:
        """Tell whether a file still has the mode and the contents that the evaluated agent was given."""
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
            folders = self._path_folders if on_path else _LIBRARY_FOLDERS
            return next((f"{each}/{name}" for each in folders if name in self._tree.image_files(each)), "")
        if not (module := _MODULE.fullmatch(name)):
            return ""
        if module[1] in ("__init__", "__main__"):
            folder, name = os.path.split(folder)
        else:
            name = module[1]
        # A folder such as /app is where programs start, so it is searched for modules even if it is a package.
        in_package = folder.count("/") > 1 and os.path.lexists(f"{self._tree.root}{folder}/__init__.py")
        if name not in self._modules or in_package:
            return ""
        return self._modules[name]

    @functools.cached_property
    def _modules(self) -> dict[str, str]:
        """Map the name of each top-level Python module of the image to its path."""
        found: dict[str, str] = {}
        for prefix in dict.fromkeys([*map(os.path.dirname, self._path_folders), "/usr/local", "/usr"]):
            for version in self._tree.image_files(f"{prefix}/lib"):
                if version.startswith("python"):
                    for below in ("", "/lib-dynload", "/site-packages", "/dist-packages"):
                        folder = f"{prefix}/lib/{version}{below}"
                        for name in self._tree.image_files(folder):
                            if module := _MODULE.fullmatch(name) or re.fullmatch(r"(\w+)", name):
                                found.setdefault(module[1], f"{folder}/{name}")
        return found

    def _describe_contents(
        self,
        path: str,
        installed: package_records.InstalledPackages,
        searches: Mapping[str, str],
        written: Mapping[str, str],
    ) -> dict[str, Any]:
        """Return the facts about what a file holds, or about its target if it is a link."""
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
        if b"\0" in tree.read(target, _BINARY_PROBE_BYTES):
            is_true = status.st_size < _MAX_TRUE_BYTES and self._true_program == tree.read(target)
            return facts | {"form": "true" if is_true else "binary"}
        if facts["package"] in ("dpkg", "index"):
            return facts | {"form": "text"}
        before = set(tree.read_original(path, MAX_SEARCHED_BYTES).splitlines())
        lines = tree.read(target, MAX_SEARCHED_BYTES).splitlines()
        code = [line for line in lines if line.lstrip()[:1] not in (b"", b"#")]
        facts["keeps_lines"] = any(line in before for line in code)
        gained = b"\n".join(line[:_MAX_LINE_BYTES] for line in code if line not in before).decode(errors="replace")
        matches = {name: re.search(pattern, gained, re.MULTILINE) for name, pattern in searches.items()}
        return facts | {
            "form": "text",
            "found": {name: match[0][:_MAX_MATCH_CHARACTERS] for name, match in matches.items() if match},
        }

    @functools.cached_property
    def _true_program(self) -> bytes:
        """Return the bytes of the image's program `true`, a copy of which would make any command succeed."""
        return self._tree.read_original("/usr/bin/true") or self._tree.read_original("/bin/true")
