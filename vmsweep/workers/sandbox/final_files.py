"""An episode's final files: every change to its containers since their snapshot, and the same made in a fresh VM.

They travel as a zip archive with a member for each service that has changes. Only a guest opens a member.
"""

import io
import zipfile
from dataclasses import dataclass, field

from vmsweep.contracts.workspace import MAX_CHANGES_BYTES
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.sample_record import FilesState
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import GuestReply

CHANGES_SECONDS = 120  # to list, pack or unpack a container's changes, before the time factor
SLOWEST_BYTES_PER_SECOND = 500_000
_SUFFIX = ".tar.gz"


@dataclass
class Spared:
    """What a task's set-up has said need not be kept: see `Workspace.spare`."""

    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


async def take(vm: Vm, services: list[str], spared: Spared, time_factor: float) -> tuple[FilesState, bytes | None]:
    """No bytes if nothing has changed. It never raises: the episode stands, whatever becomes of this."""
    seconds, left = CHANGES_SECONDS * time_factor, MAX_CHANGES_BYTES
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for service in services:
            try:
                _, changes = await vm.ask(
                    "final",
                    GuestReply,
                    seconds=seconds + left / SLOWEST_BYTES_PER_SECOND,
                    max_payload=left,
                    service=service,
                    exclude=[*spared.files, inspect_private.SANDBOX_TOOLS_DIR],
                    never_deleted=spared.folders,
                    limit=left,
                    patience=seconds / 2,  # a guest that misses its deadline would be blamed on the agent
                )
            except (VmLost, GuestFailed):
                return "lost", None
            except GuestRefused as refusal:
                if refusal.kind == "stopped" and service != services[0]:
                    continue
                return "too_large" if refusal.kind == "too_large" else "lost", None
            if changes:
                archive.writestr(service + _SUFFIX, changes)
                left -= len(changes)
    return "kept", result.getvalue() if left < MAX_CHANGES_BYTES else None


async def restore(vm: Vm, files: bytes | None, time_factor: float) -> None:
    """Raises `OSError` if the changes cannot be made."""
    if files is None:
        return
    try:
        with zipfile.ZipFile(io.BytesIO(files)) as archive:
            for member in archive.infolist():
                if member.file_size > MAX_CHANGES_BYTES:
                    raise zipfile.BadZipFile("it is too large")
                service = member.filename.removesuffix(_SUFFIX)
                seconds = CHANGES_SECONDS * time_factor + member.file_size / SLOWEST_BYTES_PER_SECOND
                await vm.ask("apply", GuestReply, archive.read(member), seconds=seconds, service=service)
    except (zipfile.BadZipFile, GuestRefused) as error:
        raise OSError(f"The episode's files cannot be restored: {error}") from None
