"""Check a host's key against known_hosts, which is only ever read.

Paramiko's own reader stops at a line with a marker, and knows no patterns.
"""

import fnmatch
import shlex
from dataclasses import dataclass
from pathlib import Path

import paramiko

from vmsweep.cluster.ssh.config import Target
from vmsweep.common.errors import InputError


@dataclass(frozen=True)
class KnownHostEntry:
    marker: str | None
    kind: str
    key: str
    file: Path


def entries(target: Target) -> list[KnownHostEntry]:
    """Return the lines of the user's and the system's known_hosts files that apply to a host."""
    files = target.paths("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
    files += target.paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
    found = []
    for file in filter(Path.is_file, files):
        for words in map(str.split, file.read_text(encoding="utf-8-sig", errors="replace").splitlines()):
            marker = words.pop(0) if words and words[0].startswith("@") else None
            if len(words) >= 3 and _matches(words[0], _name(target)):
                found.append(KnownHostEntry(marker=marker, kind=words[1], key=words[2], file=file))
    return found


def check(target: Target, known: list[KnownHostEntry], key: paramiko.PKey) -> None:
    """Raise `InputError`, with the command that fixes it, if a host's key is revoked, changed or unknown."""
    same = [entry for entry in known if entry.key == key.get_base64()]
    if revoked := [entry for entry in same if entry.marker == "@revoked"]:
        raise InputError(f"The host key of {target.name} is revoked in {revoked[0].file}.")
    if any(not entry.marker for entry in same):
        return
    offered = f"{key.get_name()} {key.fingerprint}"
    destination = target.name.removeprefix("ssh://")
    login = shlex.join(["ssh", f"ssh://{destination}" if ":" in destination else destination])
    if other := [entry for entry in known if not entry.marker]:
        forget = shlex.join(["ssh-keygen", "-f", str(other[0].file), "-R", _name(target)])
        raise InputError(
            f"The host key of {target.name} has changed: it is now {offered}. Someone may be listening in. If the "
            f"host's owner confirms that key, run `{forget}`, and then `{login}` once to accept it."
        )
    if any(entry.marker == "@cert-authority" for entry in known):
        # vmsweep cannot check a certificate, so the user's `ssh` must be made to record the plain key.
        login = login.replace(" ", f" -o HostKeyAlgorithms={key.get_name()} ", 1)
    raise InputError(
        f"The host key of {target.name} is unknown: {offered}. Run `{login}` once, to check and accept it."
    )


def _name(target: Target) -> str:
    """Return the name under which known_hosts lists a host."""
    plain = target.host if target.port == 22 else f"[{target.host}]:{target.port}"
    return (target.options.get("hostkeyalias") or plain).lower()


def _matches(names: str, name: str) -> bool:
    """Tell whether the first field of a known_hosts line, which is a hash or a list of patterns, covers a name."""
    if names.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, names) == names
        except (ValueError, AssertionError):
            return False
    patterns = names.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
