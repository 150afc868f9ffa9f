"""Resolve an SSH destination with the user's ~/.ssh/config, as OpenSSH would."""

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
MAX_INCLUDE_DEPTH = 16


@dataclass(frozen=True)
class Target:
    """A host to log in to, with the options that apply to it."""

    name: str
    """This is the destination as the user wrote it."""
    host: str
    port: int
    user: str
    options: dict[str, str]
    identities: list[Path]

    def paths(self, option: str, default: str) -> list[Path]:
        """Return the files that an option lists, with `~`, `%d` and `%h` expanded."""
        given = shlex.split(self.options.get(option) or default)
        return [Path(path.replace("%h", self.host).replace("%d", "~")).expanduser() for path in given]


def resolve(destination: str) -> Target:
    found = _DESTINATION.fullmatch(destination)
    if not found or not 0 < int(found["port"] or 22) < 65536:
        raise InputError(f"{destination!r} is not a host. Write HOST, USER@HOST or USER@HOST:PORT.")
    # As in OpenSSH, the first value of each option counts, so those of the destination go first.
    given = [f"{option} {found[option]}" for option in ("user", "port") if found[option]]
    path = Path.home() / ".ssh/config"
    try:
        lines = [*given, *_lines(path), *_lines(Path("/etc/ssh/ssh_config"))]
        options = paramiko.SSHConfig.from_text("\n".join(lines)).lookup(found["host"].strip("[]"))
        port = int(options.get("port", 22))
    except (paramiko.SSHException, OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    identities = options.pop("identityfile", None) or [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
    paths = [Path(each).expanduser() for each in identities]
    return Target(
        name=destination,
        host=options["hostname"],
        port=port,
        user=options.get("user") or getpass.getuser(),
        options=options,
        identities=paths,
    )


def _lines(path: Path, section: str = "Host *", depth: int = 0, folder: Path | None = None) -> Iterator[str]:
    """Yield the lines of a configuration file, in a form that paramiko reads as OpenSSH reads the original.

    Paramiko knows neither `Include` nor a comment after a value. `section` is the `Host` or `Match` line under which
    the file was included, and `folder` is where the relative paths of an `Include` start.
    """
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} includes itself")
    folder = folder or path.parent
    yield section
    if not path.is_file():
        return
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        name, value = _split_option(line)
        keyword = name.lower()
        if keyword == "include":
            for pattern in shlex.split(value):
                for included in sorted(glob.glob(str(folder / Path(pattern).expanduser()))):
                    yield from _lines(Path(included), section, depth + 1, folder)
            yield section
        elif keyword == "match" and _UNKNOWN_CRITERIA.intersection(value.lower().replace("!", "").split()):
            # Paramiko would take a criterion that it does not know as met. This line matches no host.
            section = "Host !*"
            yield section
        elif keyword in ("host", "match"):
            section = f"{name} {value}"
            yield section
        elif keyword == "proxycommand" and value.lower() != "none":
            yield f"{name} exec {value}"  # The `exec` also keeps paramiko from stripping the command's quotes.
        else:
            yield f"{name} {value}"


def _split_option(line: str) -> tuple[str, str]:
    """Return a line's option name, and its value without any comment."""
    name, *rest = re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1)
    value = rest[0] if rest else ""
    if name.lower() != "proxycommand":
        value = re.sub(r'\s+#[^"]*$', "", value)
    return name, value
