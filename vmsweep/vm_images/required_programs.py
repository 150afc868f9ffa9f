"""Check that this machine can run VMs and has the system programs that a worker needs."""

import platform
import shutil

from vmsweep.common.errors import InputError

DEBIAN_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "bwrap": "bubblewrap",
    "mmdebstrap": "mmdebstrap",
    "sqfstar": "squashfs-tools",
    "zstd": "zstd",
    "gcc": "gcc libc6-dev",
    "setpriv": "util-linux",
}
"""This maps each required program to the Debian packages that provide it."""


def platform_runs_vms() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def require_platform() -> None:
    if not platform_runs_vms():
        system = "macOS" if platform.system() == "Darwin" else platform.system()
        raise InputError(
            f"VMs need an x86-64 Linux machine, and this is {system} on {platform.machine()}. Make a cluster with "
            "`vmsweep cluster up`, and give --cluster NAME to `run`, `demo`, `validate`, `score` or `shell`."
        )


def require_programs() -> None:
    require_platform()
    if missing := {name: package for name, package in DEBIAN_PACKAGES.items() if not shutil.which(name)}:
        raise InputError(
            f"Missing on {platform.node()}: {', '.join(missing)}. "
            f"Install with: sudo apt-get install {' '.join(missing.values())}"
        )
