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
_INHERITED_VARIABLES = ("PATH", "http_proxy", "https_proxy", "no_proxy")
# mmdebstrap copies these two files from the host, and this script resets them.
_FORGET_HOST = "echo sandbox > /etc/hostname; : > /etc/resolv.conf"
_SKIPPED_PATHS = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*", "/usr/share/info/*")
_KEYRINGS = [Path(f"/usr/share/keyrings/debian-archive-keyring.{suffix}") for suffix in ("gpg", "pgp")]
# mmdebstrap runs under the user's subordinate ids, which cannot enter a private temporary folder such as Ray's.
_PUBLIC_TEMP_FOLDER = "/var/tmp"
QUIET_SECONDS = 60
"""A step that has reported nothing for this long reports its counts of packages."""


class _StepReporter:
    """This reports mmdebstrap's log as three steps. A slow step also shows its counts of packages now and then."""

    _NAMES = ("downloading Debian", "installing its base", "installing packages")
    _STEP_MARKERS = ("I: extracting archives", "I: installing remaining packages")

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
            elif self._step < len(self._STEP_MARKERS) and line.startswith(self._STEP_MARKERS[self._step]):
                self._step += 1
                self._report("")
        if time.monotonic() - self._reported_at >= QUIET_SECONDS:
            self._report(f" (so far {self._downloads} downloaded, {self._installed} installed)")

    def _report(self, remark: str) -> None:
        progress.report(f"{self._what}, step {self._step + 1} of {len(self._NAMES)}: {self._NAMES[self._step]}{remark}")
        self._reported_at = time.monotonic()


@contextlib.contextmanager
def _debian_keys() -> Iterator[str]:
    """Yield a folder that holds only Debian's archive keys.

    Ubuntu's apt does not trust those keys, and mmdebstrap finds them by itself only where gpg is installed. They are
    given as a folder because apt 3 is dropping its setting for a single file.
    """
    keyring = next(filter(Path.exists, _KEYRINGS), None)
    if keyring is None:
        raise InputError("Debian's archive keys are missing. Install with: sudo apt-get install debian-archive-keyring")
    with tempfile.TemporaryDirectory(prefix="vmsweep-keys-", dir=_PUBLIC_TEMP_FOLDER) as folder:
        os.chmod(folder, 0o755)
        Path(folder, "debian.gpg").symlink_to(keyring)
        yield folder


async def bootstrap(what: str, packages: Sequence[str], script: str, archive: Path) -> None:
    """Install `packages` in a new Debian system, run the shell `script` inside it, and write it to `archive`.

    `what` names the work in progress reports and in errors.
    """
    command = [
        *["setpriv", "--pdeathsig", "TERM"],  # TERM lets mmdebstrap remove its temporary folder.
        *["mmdebstrap", "--mode=unshare", "--variant=apt", "--architectures=amd64", "--format=tar", "--verbose"],
        f"--include={','.join(packages)}",
        *[f"--dpkgopt=path-exclude={pattern}" for pattern in _SKIPPED_PATHS],
        '--customize-hook=chroot "$1" /bin/sh -ec "$CUSTOMIZE"',
    ]
    env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    env["TMPDIR"] = _PUBLIC_TEMP_FOLDER
    env["CUSTOMIZE"] = f"{_FORGET_HOST}\n{script}"
    log = archive.with_suffix(".log")
    steps = _StepReporter(what)
    with _debian_keys() as keys, archive.open("wb") as out, log.open("wb") as err, log.open(errors="replace") as lines:
        command += [f"--keyring={keys}", SUITE, "-"]
        child = Child(command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        try:
            while child.returncode is None:
                await asyncio.sleep(0.2)
                steps.read(lines.read())
        finally:
            child.kill(signal.SIGTERM)
    log_tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
    log.unlink()
    if child.returncode:
        raise InputError(
            f"{what} failed:\n{log_tail}\n"
            "It needs Debian's archive to be reachable, the packages debian-archive-keyring and uidmap, and a "
            "line for this user in /etc/subuid and /etc/subgid. `make system` in vmsweep's checkout sets those up."
        )
