"""Check that this machine can run contained episodes."""

import filecmp
import os
import platform
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vmsweep.common import capacity
from vmsweep.common.errors import InputError
from vmsweep.vm_images import jail, required_programs
from vmsweep.vm_images.cache import entries, eviction
from vmsweep.workers.density import cgroups
from vmsweep.workers.doctor import escape_probes
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm import accelerator, qemu

NEEDED_GIB = 5  # Building the guest and taking a snapshot need this much free disk.
EXAMPLE_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
PROFILES = Path("/etc/apparmor.d")


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one check, with advice on how to fix it if it did not pass."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


async def examine(allow_emulation: bool) -> AsyncIterator[DoctorCheck]:
    """Yield each check's result as soon as it is known. Stop at a failure that makes later checks impossible."""
    yield _check_keys()
    try:
        required_programs.require_platform()
    except InputError as error:
        # A Mac is only ever a cluster's client, and lacks nothing for that.
        cause, _, advice = str(error).rpartition(". ")
        yield DoctorCheck("VMs", "warning" if platform.system() == "Darwin" else "failed", cause, advice)
        return
    yield DoctorCheck("size", "ok", f"{capacity.cores()} cores and {capacity.memory_mib() / 1024:.1f} GiB may be used")
    yield _check_cgroups()
    disk = _check_disk()
    yield disk
    for check in _outdated_set_up():
        yield check
    try:
        # `name` is always that of the check in progress, so that the handlers below report an error under it.
        name = "programs"
        required_programs.require_programs()
        yield DoctorCheck(name, "ok", qemu.version())
        name = "jail"
        await jail.require_jail()
        yield DoctorCheck(name, "ok", "bubblewrap makes its namespaces")
        if disk.status == "failed":
            return
        name = "KVM"
        yield await _check_kvm(allow_emulation)
        name = "VM"
        # The probes are our own code, so they may always be emulated.
        host = SharedState(allow_emulation=True)
        try:
            async for promise, held, seen in escape_probes.probe(host):
                fix = None if held else "Run no untrusted code here. Reinstall QEMU and bubblewrap, and report this."
                yield DoctorCheck(promise, "ok" if held else "failed", seen, fix)
        finally:
            await host.release()
    except InputError as error:
        cause, _, fix = str(error).rpartition(". ")
        yield DoctorCheck(name, "failed", cause or fix, fix)
    except (RuntimeError, OSError) as error:
        yield DoctorCheck(name, "failed", str(error), "Run `vmsweep images prune --all`, and try again.")


async def _check_kvm(allow_emulation: bool) -> DoctorCheck:
    reason = await accelerator.why_not_kvm()
    if not reason:
        return DoctorCheck("KVM", "ok", "a guest boots on it")
    if allow_emulation or accelerator.emulation_allowed_by_environment():
        return DoctorCheck("KVM", "warning", reason, "Use a host with KVM. Emulation is slow and does not isolate.")
    return DoctorCheck("KVM", "failed", reason, accelerator.ADVICE)


def _check_keys() -> DoctorCheck:
    """Report which API keys are set. The keys are not tried here, since a sweep tries its own before it starts."""
    if found := sorted(name for name, value in os.environ.items() if name.endswith("_API_KEY") and value):
        return DoctorCheck("keys", "ok", f"set: {', '.join(found)}")
    return DoctorCheck(
        "keys", "warning", "no *_API_KEY is set", f"Put one, such as {' or '.join(EXAMPLE_KEYS)}, in a .env file."
    )


def _outdated_set_up() -> Iterator[DoctorCheck]:
    """Yield a warning for each file of the system set-up that `make system` would remove or refresh."""
    fix = "Run `make system` in vmsweep's checkout."
    for profile in (PROFILES / "vmsweep-bwrap", PROFILES / "vmsweep-mmdebstrap"):
        if profile.exists():
            detail = f"{profile}, from an earlier vmsweep, lets any program past the limit on user namespaces"
            yield DoctorCheck("AppArmor", "warning", detail, fix)
    system = shutil.which("bwrap")
    if system and jail.OWN_BWRAP.exists() and not filecmp.cmp(system, jail.OWN_BWRAP, shallow=False):
        yield DoctorCheck(
            "bubblewrap", "warning", f"{system} has changed since {jail.OWN_BWRAP} was copied from it", fix
        )


def _check_cgroups() -> DoctorCheck:
    if controllers := cgroups.parents():
        return DoctorCheck("cgroups", "ok", f"each QEMU gets limits on {', '.join(controllers)}")
    fix = "To limit even a broken-into QEMU, start vmsweep with `systemd-run --user --scope -p Delegate=yes`."
    return DoctorCheck("cgroups", "warning", "this process may make none, so QEMU gets no cgroup of its own", fix)


def _check_disk() -> DoctorCheck:
    try:
        free = shutil.disk_usage(entries.root()).free / 2**30
        detail = f"{free:.0f} GiB free in {entries.root()}, whose limit is {eviction.limit() / 2**30:.0f} GiB"
    except InputError as error:
        return DoctorCheck("disk", "failed", str(error), "Correct VMSWEEP_CACHE or VMSWEEP_CACHE_LIMIT.")
    if free < NEEDED_GIB:
        fix = f"Free {NEEDED_GIB} GiB, with `vmsweep images prune` perhaps, or point VMSWEEP_CACHE at a larger disk."
        return DoctorCheck("disk", "failed", detail, fix)
    return DoctorCheck("disk", "ok", detail)
