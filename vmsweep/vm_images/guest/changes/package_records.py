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
"""The records of the package managers whose checksums are not read."""


class Claim(NamedTuple):
    origin: str
    """`dpkg`; `index`, for a Python package from an index; or `local`, for any other Python package."""
    algorithm: str
    digest: str


class Packages:
    """The packages that were installed or upgraded, given the records that have changed."""

    def __init__(self, tree: ContainerTree, records: Iterable[str]) -> None:
        self._tree = tree
        self._claims: dict[str, Claim] = {}
        self.plugins: set[str] = set()
        """The files by which local packages plug into pytest."""
        records = list(records)
        if sums := [path for path in records if path.endswith(".md5sums")]:
            status = f"{_DPKG}/status"
            before, now = _versions(tree.read_original(status)), _versions(tree.read(status))
            for path in sums:
                # If the version is the same, the record may have been edited, so the image's own counts.
                name = os.path.basename(path).removesuffix(".md5sums").partition(":")[0]
                is_new = now.get(name) != before.get(name) or not tree.existed(path)
                self._add_debian(tree.read(path) if is_new else tree.read_original(path))
        for path in records:
            if path.endswith("/RECORD"):
                self._add_python(os.path.dirname(path), (tree.read_original if tree.existed(path) else tree.read)(path))

    def origin(self, path: str) -> str | None:
        """Return the origin of the file's package, `edited` if the file differs from the package's, or None."""
        if (claim := self._claims.get(path)) is None:
            return None
        if (file := self._tree.open(path)) is None:
            return "edited"
        with file:
            digest = hashlib.file_digest(file, claim.algorithm).digest()
        spellings = digest.hex(), base64.urlsafe_b64encode(digest).decode().rstrip("=")
        return claim.origin if claim.digest in spellings else "edited"

    def _add_debian(self, record: bytes) -> None:
        for line in os.fsdecode(record).splitlines():
            digest, _, name = line.partition("  ")
            self._claims[self._tree.place(f"/{name}")] = Claim("dpkg", "md5", digest)

    def _add_python(self, info: str, record: bytes) -> None:
        tree, site = self._tree, os.path.dirname(info)
        is_local = tree.read(f"{info}/direct_url.json") or not tree.read(f"{info}/INSTALLER")
        try:
            rows = list(csv.reader(os.fsdecode(record).splitlines()))
        except csv.Error:
            rows = []
        for row in rows:
            if len(row) > 1 and row[1].startswith("sha256="):
                claim = Claim("local" if is_local else "index", "sha256", row[1].removeprefix("sha256="))
                self._claims[tree.place(os.path.join(site, row[0]))] = claim
        section = re.search(r"^\[pytest11]([^\[]*)", os.fsdecode(tree.read(f"{info}/entry_points.txt")), re.MULTILINE)
        if is_local and section:
            self.plugins |= {f"{info}/{name}" for name in ("entry_points.txt", "METADATA")}
            for module in re.findall(r"=\s*([\w.]+)", section[1]):
                stem = f"{site}/{module.replace('.', '/')}"
                self.plugins |= {f"{stem}.py", f"{stem}/__init__.py"}


def _versions(status: bytes) -> dict[str, str]:
    fields = re.findall(r"^(Package|Version): (.*)", os.fsdecode(status), re.MULTILINE)
    versions, package = {}, ""
    for key, value in fields:
        if key == "Package":
            package = value
        else:
            versions[package] = value
    return versions
