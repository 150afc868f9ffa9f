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
    files = target.paths("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
    files += target.paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
    found = []
    for file in filter(Path.is_file, files):
        for words in map(str.split, file.read_text(encoding="utf-8-sig", errors="replace").splitlines()):
            marker = words.pop(0) if words and words[0].startswith("@") else None
            if len(words) >= 3 and _matches(words[0], _name(target)):
                found.append(KnownHostEntry(marker, words[1], words[2], file))
    return found


def check(target: Target, known: list[KnownHostEntry], key: paramiko.PKey) -> None:
    same = [entry for entry in known if entry.key == key.get_base64()]
    if revoked := [entry for entry in same if entry.marker == "@revoked"]:
        raise InputError(f"The host key of {target.name} is revoked in {revoked[0].file}.")
    if any(not entry.marker for entry in same):
        return
    offered = f"{key.get_name()} {key.fingerprint}"
    login = shlex.join(["ssh", f"ssh://{name}" if ":" in (name := target.name.removeprefix("ssh://")) else name])
    if other := [entry for entry in known if not entry.marker]:
        forget = shlex.join(["ssh-keygen", "-f", str(other[0].file), "-R", _name(target)])
        raise InputError(
            f"The host key of {target.name} has changed: it is now {offered}. Someone may be listening in. If the "
            f"host's owner confirms that key, run `{forget}`, and then `{login}` once to accept it."
        )
    if any(entry.marker == "@cert-authority" for entry in known):
        login = login.replace(" ", f" -o HostKeyAlgorithms={key.get_name()} ", 1)  # we cannot check a certificate
    raise InputError(
        f"The host key of {target.name} is unknown: {offered}. Run `{login}` once, to check and accept it."
    )


def _name(target: Target) -> str:
    plain = target.host if target.port == 22 else f"[{target.host}]:{target.port}"
    return (target.options.get("hostkeyalias") or plain).lower()


def _matches(names: str, name: str) -> bool:
    if names.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, names) == names
        except (ValueError, AssertionError):
            return False
    patterns = names.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
