"""Read a container's files from outside it: as they are now, and as its image has them."""

import contextlib
import io
import os
import stat
from collections.abc import Collection, Sequence

MAX_READ_BYTES = 16 << 20
_MAX_LINKS = 40


class ContainerTree:
    """This reads a container's files by their paths in the container, from the guest's side."""

    def __init__(self, root: str, layers: Sequence[str], setup_paths: Collection[str]) -> None:
        """Read the container whose root folder the guest sees at `root`.

        `layers` are the folders of the image's layers, highest first. `setup_paths` are the paths that were written
        before the evaluated agent began.
        """
        self.root = root
        self._layers = layers
        self._setup_paths = setup_paths
        self._listings: dict[str, dict[str, str]] = {}
        self._resolved_folders: dict[str, str] = {}

    def image_files(self, folder: str) -> dict[str, str]:
        """Map each name in a folder of the image to the layer that holds it."""
        if folder not in self._listings:
            found = self._listings[folder] = {}
            for layer in reversed(self._layers):
                with contextlib.suppress(OSError, ValueError), os.scandir(layer + folder) as entries:
                    for entry in entries:
                        if entry.is_symlink() or entry.is_file() or entry.is_dir():
                            found[entry.name] = layer
                        else:  # A layer marks a deletion with a device.
                            found.pop(entry.name, None)
        return self._listings[folder]

    def existed(self, path: str) -> bool:
        """Tell whether the path was there when the evaluated agent began."""
        folder, name = os.path.split(path)
        return path in self._setup_paths or name in self.image_files(folder)

    def original(self, path: str) -> str | None:
        """Return the guest's path to the file as the evaluated agent was given it, or None if the guest has no copy."""
        folder, name = os.path.split(path)
        layer = self.image_files(folder).get(name)
        return layer + path if layer and path not in self._setup_paths else None

    def resolve(self, path: str) -> str:
        """Follow links as the container would. The kernel would follow an absolute link into the guest's own files."""
        resolved = ""
        rest = path.split("/")[::-1]  # This is a stack, with the next part on top.
        links = 0
        while rest and links < _MAX_LINKS:
            part = rest.pop()
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif part not in ("", "."):
                try:
                    target = os.readlink(f"{self.root}{resolved}/{part}")
                except (OSError, ValueError):
                    resolved += f"/{part}"
                else:
                    if target.startswith("/"):
                        resolved = ""
                    links += 1
                    rest += target.split("/")[::-1]
        return resolved or "/"

    def resolve_parent(self, path: str) -> str:
        """Follow the links among a path's folders, but not the path itself."""
        folder, name = os.path.split(path)
        if folder not in self._resolved_folders:
            self._resolved_folders[folder] = self.resolve(folder)
        return os.path.join(self._resolved_folders[folder], name)

    def open(self, path: str) -> io.BufferedReader | None:
        """Open a regular file for reading. Return None for anything else, including a link."""
        return _open_regular(self.root + path)

    def read(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
        return _read(self.root + path, limit)

    def read_original(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
        """Return the start of the file as the image has it, or nothing if the image lacks it."""
        folder, name = os.path.split(path)
        layer = self.image_files(folder).get(name)
        return _read(layer + path, limit) if layer else b""


def _open_regular(path: str) -> io.BufferedReader | None:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    return None


def _read(path: str, limit: int) -> bytes:
    """Return the start of a regular file. Anything else counts as empty."""
    if (file := _open_regular(path)) is None:
        return b""
    with file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size)) or b""
