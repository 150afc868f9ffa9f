"""Parse the names of images, and the prefixes that say where an image comes from."""

import re
from dataclasses import dataclass
from pathlib import Path

from vmsweep.common.errors import InputError
from vmsweep.records.sandbox.pull_limits import HUB as HUB
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE
from vmsweep.records.sandbox.stack import REGISTRY as REGISTRY

DAEMON = "docker-daemon:"
ARCHIVE = "archive:"
_ARCHIVE_PREFIXES = (ARCHIVE, "docker-archive:", "oci-archive:", "oci:")
_NAME = re.compile(
    r"(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+|\[[0-9a-fA-F:]+\](?::\d+)?)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]{0,254})(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    """This is an image's name in full, with Docker's defaults filled in."""

    host: str
    repository: str
    version: str
    """This is a tag or a digest."""

    @property
    def path(self) -> str:
        """Return the name without its host."""
        return f"{self.repository}{'@' if self.version.startswith('sha256:') else ':'}{self.version}"

    @property
    def spellings(self) -> list[str]:
        """List the ways to write the name: first those with its tag, and among those the shortest first."""
        found = [f"{self.host}/{self.path}"]
        if self.host == HUB:
            found = [self.path.removeprefix("library/"), self.path, *found]
        return list(dict.fromkeys([*found, *(each.removesuffix(":latest") for each in found)]))


def parse(name: str) -> Reference:
    found = _NAME.fullmatch(name)
    if not found or {"", ".", ".."} & set(found["repository"].split("/")):
        raise InputError(f"{name!r} is not an image's name, such as python:3.12 or registry.example/team/app:1.")
    host = HUB if found["host"] in (None, f"index.{HUB}") else found["host"]
    repository = found["repository"]
    if host == HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(host, repository, found["digest"] or found["tag"] or "latest")


def via_mirror(name: str, mirror: str | None) -> str:
    """Return the name under which a mirror of Docker Hub has the image. Other registries' names stay as they are."""
    reference = parse(name)
    return f"{mirror}/{reference.path}" if mirror and reference.host == HUB else name


def is_bundled(name: str) -> bool:
    return name in (BUNDLED_IMAGE, f"{BUNDLED_IMAGE}:latest")


def archive_path(text: str) -> Path | None:
    """Return the path that a source from the user names, or None if it is not an archive."""
    prefix = next((prefix for prefix in _ARCHIVE_PREFIXES if text.startswith(prefix)), "")
    if prefix or text.startswith(("/", "./", "../", "~")) or text.endswith((".tar", ".tar.gz", ".tgz")):
        return Path(text.removeprefix(prefix)).expanduser()
    return None


def from_user(text: str) -> str:
    """Check and normalise a source that the user gave. Unlike a name in a compose file, it may be a path.

    A path is made absolute and gets the prefix `archive:`.
    """
    if path := archive_path(text):
        if not path.exists():
            raise InputError(f"The image archive {path} does not exist.")
        return f"{ARCHIVE}{path.absolute()}"
    parse(text.removeprefix(DAEMON).removeprefix(REGISTRY))
    return text
