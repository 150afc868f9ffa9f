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
from vmsweep.workers.doctor import escape_probes
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm import accelerator, qemu

NEEDED_GIB = 5  # to build the guest and take a snapshot
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
PROFILES = Path("/etc/apparmor.d")


@dataclass(frozen=True)
class DoctorCheck:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


async def examine(allow_emulation: bool) -> AsyncIterator[DoctorCheck]:
    yield _keys()
    try:
        required_programs.require_platform()
    except InputError as error:
        # A Mac is only ever a cluster's client, and lacks nothing for that.
        cause, _, way_out = str(error).rpartition(". ")
        yield DoctorCheck("VMs", "warning" if platform.system() == "Darwin" else "failed", cause, way_out)
        return
    yield DoctorCheck("size", "ok", f"{capacity.cores()} cores and {capacity.memory_mib() / 1024:.1f} GiB may be used")
    yield (disk := _disk())
    for check in _outdated_set_up():
        yield check
    try:
        name = "programs"
        required_programs.require_programs()
        yield DoctorCheck(name, "ok", qemu.version())
        name = "jail"
        await jail.require_jail()
        yield DoctorCheck(name, "ok", "bubblewrap makes its namespaces")
        if disk.status == "failed":
            return
        name = "KVM"
        if reason := await accelerator.why_not_kvm():
            if allow_emulation or accelerator.emulation_allowed_by_environment():
                yield DoctorCheck(
                    name, "warning", reason, "Use a host with KVM. Emulation is slow and does not isolate."
                )
            else:
                yield DoctorCheck(name, "failed", reason, accelerator.ADVICE)
        else:
            yield DoctorCheck(name, "ok", "a guest boots on it")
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


def _keys() -> DoctorCheck:
    """By name only. A sweep tries its models' keys before it starts."""
    if found := sorted(name for name, value in os.environ.items() if name.endswith("_API_KEY") and value):
        return DoctorCheck("keys", "ok", f"set: {', '.join(found)}")
    return DoctorCheck(
        "keys", "warning", "no *_API_KEY is set", f"Put one, such as {' or '.join(KEYS)}, in a .env file."
    )


def _outdated_set_up() -> Iterator[DoctorCheck]:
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


def _disk() -> DoctorCheck:
    try:
        free = shutil.disk_usage(entries.root()).free / 2**30
        detail = f"{free:.0f} GiB free in {entries.root()}, whose limit is {eviction.limit() / 2**30:.0f} GiB"
    except InputError as error:
        return DoctorCheck("disk", "failed", str(error), "Correct VMSWEEP_CACHE or VMSWEEP_CACHE_LIMIT.")
    if free < NEEDED_GIB:
        fix = f"Free {NEEDED_GIB} GiB, with `vmsweep images prune` perhaps, or point VMSWEEP_CACHE at a larger disk."
        return DoctorCheck("disk", "failed", detail, fix)
    return DoctorCheck("disk", "ok", detail)
