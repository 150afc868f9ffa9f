"""Run a host program that handles hostile bytes, such as QEMU or the layer converter, in a bubblewrap jail.

The program runs without privileges and in its own namespaces. Apart from /usr, it sees only the files that it is given.
"""

import asyncio
import contextlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from vmsweep.common.errors import InputError, MachineFault
from vmsweep.vm_images.processes import Child

NOBODY = 65534
KVM = "/dev/kvm"
OWN_BWRAP = Path("/usr/local/libexec/vmsweep/bwrap")
"""install-system.sh puts a copy of bubblewrap here if AppArmor does not let the system's one make the jail."""

# bubblewrap arms its parent-death signal a few milliseconds after it starts, and an owner that is killed
# before then would leave the program running. So first write to a pipe that only the owner reads: if the
# owner is gone that fails, and if not, the signal is armed by now.
# `ulimit -f` counts 512-byte blocks, and `ulimit -d` counts KiB.
_ENTER = 'echo >&0 && ulimit -c 0 && ulimit -f "$1" && ulimit -d "$2" && shift 2 && exec "$@" </dev/null'
_KEPT_OUTPUT_BYTES = 4000


class JailError(MachineFault):
    """A jailed program failed. The message is the end of its standard error."""


def bubblewrap() -> str:
    """Return the path of the bubblewrap program, preferring vmsweep's own copy."""
    return str(OWN_BWRAP) if OWN_BWRAP.exists() else shutil.which("bwrap") or "bwrap"


class Jailed(Child):
    """This is a program running in the jail. It sees `files` read-only under /in, and `fds` as /proc/self/fd/N."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        files: Mapping[str, Path],
        fds: Sequence[int] = (),
        max_file_bytes: int,
        max_memory_mib: int = 16 * 1024,
        stdout: IO[bytes] | None = None,
        kvm: bool = False,
    ) -> None:
        self._stderr, stderr = os.pipe()
        self._lifeline, lifeline = os.pipe()
        os.set_blocking(self._stderr, False)
        self._output_tail = b""
        self._info, info = os.pipe()
        to_close = [stderr, lifeline, info]

        command = [bubblewrap(), "--info-fd", str(info)]
        # The program has no network, sees no other process, and cannot make further user namespaces.
        command += ["--unshare-all", "--unshare-user", "--disable-userns", "--hostname", "jail"]
        # As PID 1, the program takes everything else in the jail with it when it dies.
        command += ["--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
        # It sees programs and libraries, but not the rest of /etc, a home folder or the cache.
        command += ["--ro-bind", "/usr", "/usr", "--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache"]
        for name in ("bin", "lib", "lib64"):
            command += ["--symlink", f"usr/{name}", f"/{name}"]
        command += ["--proc", "/proc"]
        devices = ["/dev/null", "/dev/urandom"]
        if kvm:
            devices.append(KVM)
        for device in devices:
            command += ["--dev-bind", device, device]

        as_root = os.geteuid() == 0
        passed_fds = [*fds, info]
        for name, path in files.items():
            if as_root:
                # Root's jail runs as `nobody`, who cannot walk to root's cache, nor write root's files.
                fd = os.open(path, os.O_RDONLY)
                to_close.append(fd)
                passed_fds.append(fd)
                command += ["--symlink", f"/proc/self/fd/{fd}", f"/in/{name}"]
            else:
                # An open file would not do here: its owner could reopen it for writing through /proc.
                command += ["--ro-bind", str(path), f"/in/{name}"]
        command += ["--remount-ro", "/", "--chdir", "/"]
        # Under an AppArmor profile, as on Ubuntu, the kernel disarms the parent-death signal as the program starts.
        command += ["/usr/bin/setpriv", "--pdeathsig", "KILL"]
        command += ["/bin/sh", "-c", _ENTER, "jail", str(max_file_bytes // 512), str(max_memory_mib << 10), *argv]

        # `nobody` needs the group of /dev/kvm to open it, but must never be given root's group.
        groups = [gid] if kvm and (gid := os.stat(KVM).st_gid) != 0 else []
        try:
            super().__init__(
                command,
                env={"PATH": "/usr/local/bin:/usr/bin"},
                cwd="/",
                stdin=lifeline,
                stdout=stdout or stderr,
                stderr=stderr,
                pass_fds=passed_fds,
                **({"user": NOBODY, "group": NOBODY, "extra_groups": groups} if as_root else {}),
            )
        except BaseException:
            to_close += [self._stderr, self._lifeline, self._info]
            raise
        finally:
            for fd in to_close:
                os.close(fd)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._stderr, self._read_output)

    async def program_pid(self) -> int | None:
        """Return the host's id for the jailed program's process, or None if the jail could not be made. Ask once."""

        def read(fd: int) -> bytes:
            with open(fd, "rb") as info:
                return info.read()

        described = await asyncio.shield(self._loop.run_in_executor(None, read, os.dup(self._info)))
        return int(json.loads(described)["child-pid"]) if described else None

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self._stderr, 1 << 16)
            self._output_tail = (self._output_tail + chunk)[-_KEPT_OUTPUT_BYTES:]
            if not chunk:
                self._loop.remove_reader(self._stderr)

    @property
    def complaint(self) -> str:
        """Return the end of what the program has printed."""
        return self._output_tail.decode(errors="replace").strip()

    def close(self) -> None:
        """Kill the program if it still runs. This cannot be cancelled, so it is safe in any clean-up."""
        if self._lifeline < 0:
            return
        self.kill()
        self._process.wait()
        self._read_output()
        self._loop.remove_reader(self._stderr)
        os.close(self._stderr)
        os.close(self._lifeline)
        os.close(self._info)
        self._lifeline = -1


def scratch_file(folder: Path) -> IO[bytes]:
    """Open a file that a jailed program may write. The file has no name, so even a SIGKILL leaves nothing behind."""
    file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
    if os.geteuid() == 0:
        os.fchown(file.fileno(), NOBODY, NOBODY)
    return file


async def run(
    argv: Sequence[str],
    *,
    files: Mapping[str, Path],
    fds: Sequence[int] = (),
    max_file_bytes: int,
    stdout: IO[bytes] | None = None,
    seconds: float,
    kvm: bool = False,
) -> None:
    """Run a program in the jail until it ends. Raise `JailError` if it fails or takes more than `seconds`."""
    with contextlib.closing(
        Jailed(argv, files=files, fds=fds, max_file_bytes=max_file_bytes, stdout=stdout, kvm=kvm)
    ) as jailed:
        try:
            status = await asyncio.wait_for(jailed.wait(), seconds)
        except TimeoutError:
            raise JailError(f"it took more than {seconds:.0f} s") from None
    if status:
        raise JailError(jailed.complaint or f"exit status {status}")


async def require_jail() -> None:
    """Raise an error that says what to do if this machine cannot make the jail."""
    try:
        await run(["true"], files={}, max_file_bytes=0, seconds=60)
    except JailError as error:
        raise InputError(
            f"The jail cannot be set up on {platform.node()} ({error}). "
            "Install bubblewrap 0.8 or later, and allow user namespaces: on Ubuntu, `make system` in vmsweep's "
            "checkout does that; a container needs an unmasked /proc, as docs/guides/clusters.md describes; "
            "elsewhere, raise the sysctl user.max_user_namespaces."
        ) from None
