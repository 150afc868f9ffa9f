"""The VM as a whole: its disks, and what it does before a snapshot and after a restore."""

import fcntl
import gc
import os
import struct
import time
from glob import glob
from pathlib import Path

from .network import local_attempts

RNDADDENTROPY = 0x40085203
RNDRESEEDCRNG = 0x5207


def disk(lun: int) -> str:
    """The device of a disk. QEMU adds disks as it restores a snapshot, so the kernel must be told to look."""
    Path("/sys/class/scsi_host/host0/scan").write_text(f"0 0 {lun}")
    for _ in range(3000):
        for found in glob(f"/sys/bus/scsi/devices/0:0:0:{lun}/block/*"):
            device = "/dev/" + os.path.basename(found)
            try:
                # The device's name appears a moment before it can be opened.
                os.close(os.open(device, os.O_RDONLY))
            except OSError:
                break
            return device
        time.sleep(0.02)
    raise TimeoutError(f"disk {lun} did not appear")


def quiesce() -> None:
    local_attempts.collect()  # what the services tried before the snapshot belongs to no episode
    # Dirty pages would be written again by every clone, and a collection would unshare the agent's heap.
    os.sync()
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
