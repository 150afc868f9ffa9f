"""Read a container's files from outside it: as they are now, and as its image has them."""

import contextlib
import io
import os
import stat
from collections.abc import Collection, Sequence

MAX_READ_BYTES = 16 << 20
_MAX_LINKS = 40


class ContainerTree:
    def __init__(self, root: str, layers: Sequence[str], set_up: Collection[str]) -> None:
        """`layers` are the image's, highest first. `set_up` are the paths that were written before the agent began."""
        self.root = root
        self._layers = layers
        self._set_up = set_up
        self._listings: dict[str, dict[str, str]] = {}
        self._folders: dict[str, str] = {}

    def image_files(self, folder: str) -> dict[str, str]:
        """Map each name in a folder of the image to the layer that holds it."""
        if folder not in self._listings:
            found = self._listings[folder] = {}
            for layer in reversed(self._layers):
                with contextlib.suppress(OSError, ValueError), os.scandir(layer + folder) as entries:
                    for entry in entries:
                        if entry.is_symlink() or entry.is_file() or entry.is_dir():
                            found[entry.name] = layer
                        else:  # a layer marks a deletion with a device
                            found.pop(entry.name, None)
        return self._listings[folder]

    def existed(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return path in self._set_up or name in self.image_files(folder)

    def original(self, path: str) -> str | None:
        """Return where the guest has the file that the agent was given, if the guest still has it."""
        folder, name = os.path.split(path)
        layer = self.image_files(folder).get(name)
        return layer + path if layer and path not in self._set_up else None

    def resolve(self, path: str) -> str:
        """Follow links as the container would. The kernel would follow an absolute link into the guest's own files."""
        done, rest, links = "", path.split("/")[::-1], 0
        while rest and links < _MAX_LINKS:
            part = rest.pop()
            if part == "..":
                done = done.rpartition("/")[0]
            elif part not in ("", "."):
                try:
                    target = os.readlink(f"{self.root}{done}/{part}")
                except (OSError, ValueError):
                    done += f"/{part}"
                else:
                    done, links = "" if target.startswith("/") else done, links + 1
                    rest += target.split("/")[::-1]
        return done or "/"

    def place(self, path: str) -> str:
        """Follow the links among a path's folders, but not the path itself."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = self.resolve(folder)
        return os.path.join(self._folders[folder], name)

    def open(self, path: str) -> io.BufferedReader | None:
        return _open_regular(self.root + path)

    def read(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
        return _read(self.root + path, limit)

    def read_original(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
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
