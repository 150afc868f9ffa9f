"""Tell whether a file is as dpkg or pip installed it, from the records that those programs leave."""

import base64
import csv
import hashlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from .container_tree import ContainerTree

_DPKG = "/var/lib/dpkg"
RECORDS = re.compile(rf"\.dist-info/RECORD$|^{_DPKG}/info/.*\.md5sums$")
OTHER_RECORDS = re.compile(
    r"/apk/db/installed$|/rpm/[^/]+$|/conda-meta/history$|/pacman/local/"
    r"|/node_modules/\.(package-lock\.json|yarn-integrity|modules\.yaml)$"
)
"""This matches the records of other package managers, whose checksums are not read."""


class RecordedChecksum(NamedTuple):
    """This is the checksum that a package manager recorded for one file."""

    origin: str
    """This is `dpkg`, `index` for a Python package from an index, or `local` for any other Python package."""
    algorithm: str
    digest: str


class InstalledPackages:
    """This holds the checksums of the packages that were installed or upgraded, read from the changed records."""

    def __init__(self, tree: ContainerTree, records: Iterable[str]) -> None:
        self._tree = tree
        self._checksums: dict[str, RecordedChecksum] = {}
        self.plugins: set[str] = set()
        """These are the files by which local packages plug into pytest."""
        records = list(records)
        if debian_records := [path for path in records if path.endswith(".md5sums")]:
            status = f"{_DPKG}/status"
            before, now = _versions(tree.read_original(status)), _versions(tree.read(status))
            for path in debian_records:
                # If the version is the same, the record may have been edited, so the image's own counts.
                name = os.path.basename(path).removesuffix(".md5sums").partition(":")[0]
                is_new = now.get(name) != before.get(name) or not tree.existed(path)
                self._add_debian(tree.read(path) if is_new else tree.read_original(path))
        for path in records:
            if path.endswith("/RECORD"):
                record = tree.read_original(path) if tree.existed(path) else tree.read(path)
                self._add_python(os.path.dirname(path), record)

    def origin(self, path: str) -> str | None:
        """Return the origin of the file's package, `edited` if the file differs from the package's, or None."""
        if (checksum := self._checksums.get(path)) is None:
            return None
        if (file := self._tree.open(path)) is None:
            return "edited"
        with file:
            digest = hashlib.file_digest(file, checksum.algorithm).digest()
        spellings = digest.hex(), base64.urlsafe_b64encode(digest).decode().rstrip("=")
        return checksum.origin if checksum.digest in spellings else "edited"

    def _add_debian(self, record: bytes) -> None:
        for line in os.fsdecode(record).splitlines():
            digest, _, name = line.partition("  ")
            self._checksums[self._tree.resolve_parent(f"/{name}")] = RecordedChecksum("dpkg", "md5", digest)

    def _add_python(self, dist_info: str, record: bytes) -> None:
        tree = self._tree
        site = os.path.dirname(dist_info)
        is_local = tree.read(f"{dist_info}/direct_url.json") or not tree.read(f"{dist_info}/INSTALLER")
        try:
            rows = list(csv.reader(os.fsdecode(record).splitlines()))
        except csv.Error:
            rows = []
        for row in rows:
            if len(row) > 1 and row[1].startswith("sha256="):
                checksum = RecordedChecksum("local" if is_local else "index", "sha256", row[1].removeprefix("sha256="))
                self._checksums[tree.resolve_parent(os.path.join(site, row[0]))] = checksum
        section = re.search(
            r"^\[pytest11]([^\[]*)", os.fsdecode(tree.read(f"{dist_info}/entry_points.txt")), re.MULTILINE
        )
        if is_local and section:
            self.plugins |= {f"{dist_info}/{name}" for name in ("entry_points.txt", "METADATA")}
            for module in re.findall(r"=\s*([\w.]+)", section[1]):
                stem = f"{site}/{module.replace('.', '/')}"
                self.plugins |= {f"{stem}.py", f"{stem}/__init__.py"}


def _versions(status: bytes) -> dict[str, str]:
    """Return the version of each package in dpkg's status file, by the package's name."""
    fields = re.findall(r"^(Package|Version): (.*)", os.fsdecode(status), re.MULTILINE)
    versions, package = {}, ""
    for key, value in fields:
        if key == "Package":
            package = value
        else:
            versions[package] = value
    return versions
