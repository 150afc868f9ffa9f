"""Build the two disks that every VM boots from: the guest system, and the guest agent.

The guest system holds Debian's kernel and Docker Engine, and takes minutes to build. The guest agent is on a separate
disk, so that a new version of vmsweep needs no new system.
"""

import asyncio
import contextlib
import shutil
import tarfile
from pathlib import Path
from typing import Any

from vmsweep.common.hashing import fingerprint
from vmsweep.vm_images import debian, progress
from vmsweep.vm_images.cache import cache_store
from vmsweep.vm_images.images import layers

PACKAGES = [
    # tiny-initramfs is only there to keep the kernel package from pulling in a large generator.
    *[
        "linux-image-cloud-amd64",
        "tiny-initramfs",
        "busybox-static",
        "kmod",
        "mount",
        "tini",
        "e2fsprogs",
        "iproute2",
    ],
    *["docker.io", "docker-cli", "docker-compose", "docker-buildx", "crun", "nftables"],
    *["python3", "python3-docker"],
]

# Disks are numbered by SCSI LUN. The system is 0, the guest agent is 1, and the only writable disk is 2.
FIRST_TASK_LUN = 3

# This is the initramfs's init script. It mounts the system under a writable overlay, and then runs guest/boot.sh.
_INIT = r"""#!/busybox sh
set -e
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
for module in /modules/*; do
    case $module in *scsi_mod*) insmod $module scan=manual ;; *) insmod $module ;; esac
done
disk() {
    echo "0 0 $1" > /sys/class/scsi_host/host0/scan
    until name=$(ls /sys/bus/scsi/devices/0:0:0:$1/block) && head -c 1 /dev/$name > /dev/null; do
        sleep 0.05
    done 2> /dev/null
    echo /dev/$name
}
mount -t squashfs -o ro $(disk 0) /lower
mount -t tmpfs tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work overlay /root
tar -xf $(disk 1) -C /root/opt
export SCRATCH=$(disk 2)
umount /sys
mount --move /dev /root/dev
exec switch_root /root /bin/sh /opt/agent/boot.sh
"""

# This script runs inside the new system as it is built, and makes the initramfs.
_CUSTOMIZE = rf"""
version=$(ls /lib/modules)
mkdir /initramfs && cd /initramfs && mkdir bin dev sys lower rw root modules
cp /usr/bin/busybox .
cat > init <<'END'
{_INIT}END
chmod +x init
count=10
for module in $(modprobe -S $version -a --show-depends virtio_scsi sd_mod squashfs overlay \
        | busybox awk '$1 == "insmod" && !seen[$2]++ {{print $2}}'); do
    count=$((count + 1))
    busybox xzcat $module > modules/$count-$(basename $module .xz)
done
find . | busybox cpio -o -H newc > /boot/initramfs
cp /boot/vmlinuz-$version /boot/kernel
cd / && rm -r /initramfs /boot/vmlinuz-* /boot/initrd.img-*
"""

_CPIO_MAGIC = b"070701"
_CPIO_HEADER_BYTES = 110


async def system() -> cache_store.CacheEntry:
    """Return the cache entry of the guest system, which holds the files `kernel`, `initramfs` and `disk`."""
    key = fingerprint([debian.SUITE, PACKAGES, _CUSTOMIZE, layers.VERSION])
    return await cache_store.obtain("system", key, _build_system)


async def _build_system(folder: Path) -> dict[str, Any]:
    what = "Building the guest system"
    with progress.step(what, announce=False):
        archive = folder / "root.tar"
        await debian.bootstrap(what, PACKAGES, _CUSTOMIZE, archive)
        await asyncio.to_thread(_copy_boot_files, archive, folder)
        await layers.convert(archive, folder)
        archive.unlink()
    return {"name": "guest system"}


def _copy_boot_files(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for name in ("kernel", "initramfs"):
            source = tar.extractfile(f"./boot/{name}")
            assert source is not None
            with (folder / name).open("wb") as target:
                shutil.copyfileobj(source, target)


async def busybox() -> bytes:
    """Return the statically linked BusyBox from the guest's initramfs, which is a cpio archive of the `newc` format."""
    with contextlib.closing(await system()) as entry, (entry.path / "initramfs").open("rb") as archive:
        while (header := archive.read(_CPIO_HEADER_BYTES)).startswith(_CPIO_MAGIC):
            size = int(header[54:62], 16)
            name_size = int(header[94:102], 16)
            # The name and the content are each padded to a multiple of four bytes.
            name = archive.read(name_size).rstrip(b"\0")
            archive.read(-archive.tell() % 4)
            content = archive.read(size)
            archive.read(-archive.tell() % 4)
            if name.removeprefix(b"./") == b"busybox":
                return content
    raise RuntimeError("The guest's initramfs has no busybox.")


async def agent() -> cache_store.CacheEntry:
    """Return the cache entry of the guest agent. Its file `disk` is a tar archive of the folder `guest`."""
    source = Path(__file__).with_name("guest")
    files = {str(file.relative_to(source)): file for file in sorted([*source.rglob("*.py"), *source.rglob("*.sh")])}

    async def build(folder: Path) -> dict[str, Any]:
        with tarfile.open(folder / "disk", "w", format=tarfile.GNU_FORMAT, dereference=True) as tar:
            for name, file in files.items():
                tar.add(file, f"agent/{name}")
        return {"name": "guest agent"}

    key = fingerprint({name: file.read_text() for name, file in files.items()})
    return await cache_store.obtain("agent", key, build)
