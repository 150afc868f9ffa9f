"""Build a Debian root file system as a tar archive, with no need for root."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from vmsweep.common.errors import InputError
from vmsweep.vm_images import progress
from vmsweep.vm_images.processes import Child

SUITE = "trixie"
_PASSED_ON = ("PATH", "http_proxy", "https_proxy", "no_proxy")
# mmdebstrap copies these two files from the host.
_FORGET_HOST = "echo sandbox > /etc/hostname; : > /etc/resolv.conf"
_SKIPPED = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*", "/usr/share/info/*")
_KEYRINGS = [Path(f"/usr/share/keyrings/debian-archive-keyring.{suffix}") for suffix in ("gpg", "pgp")]
# mmdebstrap works under other ids than the user's, which could not enter a private folder, such as Ray's.
_OPEN_TO_ALL = "/var/tmp"
QUIET_SECONDS = 60


class _Steps:
    """Turn mmdebstrap's log into three steps. A step that is slow also shows its counts of packages now and then."""

    _NAMES = ("downloading Debian", "installing its base", "installing packages")
    _BEGINNINGS = ("I: extracting archives", "I: installing remaining packages")

    def __init__(self, what: str) -> None:
        self._what = what
        self._step = self._downloads = self._installed = 0
        self._report(" (only on first use)")

    def read(self, text: str) -> None:
        for line in text.splitlines():
            if line.startswith("Get:"):
                self._downloads += 1
            elif line.startswith("Setting up "):
                self._installed += 1
            elif line.startswith(self._BEGINNINGS[self._step : self._step + 1]):
                self._step += 1
                self._report("")
        if time.monotonic() - self._reported >= QUIET_SECONDS:
            self._report(f" (so far {self._downloads} downloaded, {self._installed} installed)")

    def _report(self, remark: str) -> None:
        progress.report(f"{self._what}, step {self._step + 1} of {len(self._NAMES)}: {self._NAMES[self._step]}{remark}")
        self._reported = time.monotonic()


@contextlib.contextmanager
def _debian_keys() -> Iterator[str]:
    """Yield a folder that holds only Debian's archive keys.

    Ubuntu's apt does not trust those keys, and mmdebstrap finds them by itself only where gpg is installed. They are
    given as a folder because apt 3 is dropping its setting for a single file.
    """
    keyring = next(filter(Path.exists, _KEYRINGS), None)
    if keyring is None:
        raise InputError("Debian's archive keys are missing. Install with: sudo apt-get install debian-archive-keyring")
    with tempfile.TemporaryDirectory(prefix="vmsweep-keys-", dir=_OPEN_TO_ALL) as folder:
        os.chmod(folder, 0o755)
        Path(folder, "debian.gpg").symlink_to(keyring)
        yield folder


async def bootstrap(what: str, packages: Sequence[str], script: str, archive: Path) -> None:
    """Install `packages`, run the shell `script` inside, and write the result to `archive`."""
    command = [
        *["setpriv", "--pdeathsig", "TERM"],  # TERM, so that mmdebstrap removes its temporary folder
        *["mmdebstrap", "--mode=unshare", "--variant=apt", "--architectures=amd64", "--format=tar", "--verbose"],
        f"--include={','.join(packages)}",
        *[f"--dpkgopt=path-exclude={pattern}" for pattern in _SKIPPED],
        '--customize-hook=chroot "$1" /bin/sh -ec "$CUSTOMIZE"',
    ]
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    env["TMPDIR"] = _OPEN_TO_ALL
    env["CUSTOMIZE"] = f"{_FORGET_HOST}\n{script}"
    log = archive.with_suffix(".log")
    steps = _Steps(what)
    with _debian_keys() as keys, archive.open("wb") as out, log.open("wb") as err, log.open(errors="replace") as lines:
        command += [f"--keyring={keys}", SUITE, "-"]
        child = Child(command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        try:
            while child.returncode is None:
                await asyncio.sleep(0.2)
                steps.read(lines.read())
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
