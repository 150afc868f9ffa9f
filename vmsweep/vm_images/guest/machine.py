"""Find the VM's disks, prepare the VM for a snapshot, and refresh it after a restore."""

import fcntl
import gc
import os
import struct
import time
from glob import glob
from pathlib import Path

from .network import local_attempts
from .resources import page_cache

RNDADDENTROPY = 0x40085203
RNDRESEEDCRNG = 0x5207
DISK_CHECKS = 3000
DISK_CHECK_SECONDS = 0.02


def disk(lun: int) -> str:
    """Return a disk's device path. QEMU adds disks as it restores a snapshot, so the kernel is told to scan first."""
    Path("/sys/class/scsi_host/host0/scan").write_text(f"0 0 {lun}")
    for _ in range(DISK_CHECKS):
        for found in glob(f"/sys/bus/scsi/devices/0:0:0:{lun}/block/*"):
            device = "/dev/" + os.path.basename(found)
            try:
                # The device's name appears a moment before it can be opened.
                os.close(os.open(device, os.O_RDONLY))
            except OSError:
                break
            return device
        time.sleep(DISK_CHECK_SECONDS)
    raise TimeoutError(f"disk {lun} did not appear")


def quiesce() -> None:
    """Prepare the VM to be saved as a snapshot."""
    local_attempts.collect()  # Attempts that were made before the snapshot belong to no episode.
    # Every clone would write dirty pages again, and a garbage collection would unshare the guest agent's heap.
    os.sync()
    page_cache.note_snapshot()
    gc.collect()
    gc.freeze()


def resume(now_ns: int, payload: bytes) -> None:
    """Give this clone the right time, and random bytes that no other clone has."""
    time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
    device = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(device, RNDADDENTROPY, struct.pack("ii", 8 * len(payload), len(payload)) + payload)
        fcntl.ioctl(device, RNDRESEEDCRNG)
    finally:
        os.close(device)
