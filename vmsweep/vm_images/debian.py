"""Build a Debian root file system as a tar archive, with no need for root."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from vmsweep.records.errors import InputError
from vmsweep.vm_images import progress
from vmsweep.vm_images.processes import Child

SUITE = "trixie"
_PASSED_ON = ("PATH", "http_proxy", "https_proxy", "no_proxy")
# mmdebstrap copies these two files from the host.
_FORGET_HOST = "echo sandbox > /etc/hostname; : > /etc/resolv.conf"
_SKIPPED = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*", "/usr/share/info/*")


async def bootstrap(what: str, packages: Sequence[str], script: str, archive: Path) -> None:
    """Install `packages`, run the shell `script` inside, and write the result to `archive`."""
    command = [
        *["setpriv", "--pdeathsig", "TERM"],  # TERM, so that mmdebstrap removes its temporary folder
        *["mmdebstrap", "--mode=unshare", "--variant=apt", "--architectures=amd64", "--format=tar"],
        f"--include={','.join(packages)}",
        *[f"--dpkgopt=path-exclude={pattern}" for pattern in _SKIPPED],
        '--customize-hook=chroot "$1" /bin/sh -ec "$CUSTOMIZE"',
        *[SUITE, "-"],
    ]
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    # It works under other ids than the user's, which could not enter a private folder, such as Ray's.
    env["TMPDIR"] = "/var/tmp"
    env["CUSTOMIZE"] = f"{_FORGET_HOST}\n{script}"
    log = archive.with_suffix(".log")
    with archive.open("wb") as out, log.open("wb") as err, log.open(errors="replace") as lines:
        child = Child(command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        try:
            while child.returncode is None:
                await asyncio.sleep(0.2)
                for line in lines:
                    if line.startswith("I: ") and line.endswith("...\n") and "tempdir" not in line:
                        progress.report(f"{what}: {line[3:-4]}")
        finally:
            child.kill(signal.SIGTERM)
    complaint = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
    log.unlink()
    if child.returncode:
        raise InputError(
            f"{what} failed:\n{complaint}\n"
            "It needs Debian's archive to be reachable, the packages debian-archive-keyring and uidmap, and a "
            "line for this user in /etc/subuid and /etc/subgid. `make system` in vmsweep's checkout sets those up."
        )
