"""What ~/.ssh/config says of a destination."""

import getpass
import glob
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import paramiko

from vmsweep.common.errors import InputError

_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[\w.\\@-]+)@)?(?P<host>\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::(?P<port>\d+))?"
)
_UNKNOWN_CRITERIA = {"tagged", "localnetwork", "command", "sessiontype", "version"}
MAX_INCLUDES = 16  # within one another


@dataclass(frozen=True)
class Target:
    name: str
    """As the user wrote it."""
    host: str
    port: int
    user: str
    options: dict[str, str]
    identities: list[Path]

    def paths(self, option: str, default: str) -> list[Path]:
        given = shlex.split(self.options.get(option) or default)
        return [Path(path.replace("%h", self.host).replace("%d", "~")).expanduser() for path in given]


def resolve(destination: str) -> Target:
    found = _DESTINATION.fullmatch(destination)
    if not found or not 0 < int(found["port"] or 22) < 65536:
        raise InputError(f"{destination!r} is not a host. Write HOST, USER@HOST or USER@HOST:PORT.")
    # As OpenSSH does, the first value of each option counts.
    given = [f"{option} {found[option]}" for option in ("user", "port") if found[option]]
    path = Path.home() / ".ssh/config"
    try:
        lines = [*given, *_lines(path, "Host *", 0), *_lines(Path("/etc/ssh/ssh_config"), "Host *", 0)]
        options = paramiko.SSHConfig.from_text("\n".join(lines)).lookup(found["host"].strip("[]"))
        port = int(options.get("port", 22))
    except (paramiko.SSHException, OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    identities = options.pop("identityfile", None) or [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
    paths = [Path(each).expanduser() for each in identities]
    return Target(destination, options["hostname"], port, options.get("user") or getpass.getuser(), options, paths)


def _lines(path: Path, section: str, depth: int, folder: Path | None = None) -> Iterator[str]:
    """Paramiko knows neither `Include` nor a comment after a value."""
    if depth > MAX_INCLUDES:
        raise ValueError(f"{path} includes itself")
    yield section
    for line in path.read_text(encoding="utf-8-sig").splitlines() if path.is_file() else []:
        name, value = [*re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1), ""][:2]
        if name.lower() != "proxycommand":
            value = re.sub(r'\s+#[^"]*$', "", value)
        if name.lower() == "include":
            for pattern in shlex.split(value):
                for included in sorted(glob.glob(str((folder or path.parent) / Path(pattern).expanduser()))):
                    yield from _lines(Path(included), section, depth + 1, folder or path.parent)
            yield section
        elif name.lower() in ("host", "match"):
            # It would take a criterion that it does not know as met.
            unknown = name.lower() == "match" and _UNKNOWN_CRITERIA.intersection(value.lower().replace("!", "").split())
            yield (section := "Host !*" if unknown else f"{name} {value}")
        elif name.lower() == "proxycommand" and value.lower() != "none":
            yield f"{name} exec {value}"  # which also keeps it from stripping quotes
        else:
            yield f"{name} {value}"
