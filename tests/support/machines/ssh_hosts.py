"""Hosts for the tests of clusters. Each has namespaces of its own, an ordinary user and a real sshd, so they need root.

The hosts share a network that leads nowhere, which the test's own thread joins. They do not see this checkout.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys

import platformdirs
import psutil
import pytest

from tests.support.common import eventually, started, write
from tests.support.paths import REPOSITORY
from vmsweep.cluster.transport import python_packages
from vmsweep.common import paths
from vmsweep.common.hashing import fingerprint

MARKS = [
    pytest.mark.slow,
    pytest.mark.vm,
    pytest.mark.ray,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(os.geteuid() != 0, reason="its hosts need root"),
]
CLONE_NEWNET = 0x40000000
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BOOT = """
hostname "$NAME"
mkdir -p "$DISK"/{etc,work,work2,work3,home,tmp,var/tmp,var/log,var/lib/cloud,usr/local/sbin}
chmod 1777 "$DISK"/tmp "$DISK"/var/tmp
mount -t overlay -o "lowerdir=/etc,upperdir=$DISK/etc,workdir=$DISK/work" overlay /etc
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /mnt
mount -t tmpfs tmpfs /var/cache/apt
mkdir /run/sshd /mnt/wheels /mnt/shared /mnt/disk
mount --bind "$WHEELS" /mnt/wheels
mount --bind "$SHARED" /mnt/shared
mount --bind "$DISK" /mnt/disk
cd /
mount -t tmpfs tmpfs "$CHECKOUT"
mount -t overlay -o lowerdir=/var/lib,upperdir=/mnt/disk/var/lib,workdir=/mnt/disk/work2 overlay /var/lib
mount -t overlay -o lowerdir=/usr,upperdir=/mnt/disk/usr,workdir=/mnt/disk/work3 overlay /usr
for folder in home var/tmp var/log tmp; do mount --bind "/mnt/disk/$folder" "/$folder"; done
printf '[global]\\nno-index = true\\nfind-links = /mnt/wheels\\n' > /etc/pip.conf
printf '#!/bin/sh\\ntouch /mnt/disk/off\\n' > /usr/local/sbin/poweroff
chmod +x /usr/local/sbin/poweroff
until ip link set lan up 2> /dev/null; do sleep 0.1; done
ip link set lo up
ip address add "$ADDRESS/16" dev lan
ip route add default dev lan
rm -f /etc/ssh/ssh_host_*
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
/usr/sbin/sshd -f /dev/null -h /etc/ssh/ssh_host_ed25519_key
touch /mnt/disk/booted
eval "$SCRIPT"
until [ -e /mnt/disk/off ]; do sleep 0.5; done
"""


def sh(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def wheels():
    """Return a folder with the wheels that a package index would give the system's Python."""
    pins = python_packages.build_bundle()[0]["pins"]
    folder = platformdirs.user_cache_path("vmsweep-tests") / fingerprint([pins, sh("/usr/bin/python3", "-V")])
    if not (folder / "done").exists():
        sh(sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "download", "--quiet", "--dest", folder, *pins)
        (folder / "done").touch()
    return folder


class Host:
    def __init__(self, process, name, address, disk):
        self.process = process
        self.name = name
        self.address = address
        self.disk = disk

    def processes(self, name=""):
        """List the host's processes whose command line contains `name`."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if name in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def link(self, state):
        """Set the host's network link "up" or "down"."""
        sh("ip", "link", "set", self.name, state)

    def known_hosts_line(self):
        return f"{self.address} {(self.disk / 'etc/ssh/ssh_host_ed25519_key.pub').read_text()}"


class Lab:
    """A private network on which a test boots hosts."""

    def __init__(self, stack, folder, address):
        self._stack = stack
        self._folder = folder
        self._wheels = wheels()
        self.address = address
        self.shared = folder / "shared"
        """Every host sees this folder as /mnt/shared."""
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self._archive("squashfs-tools")
        libc = ctypes.CDLL(None)
        before = stack.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
        assert libc.unshare(CLONE_NEWNET) == 0
        stack.callback(libc.setns, before.fileno(), CLONE_NEWNET)
        sh("ip", "link", "set", "lo", "up")
        sh("ip", "link", "add", "switch", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        sh("ip", "address", "add", f"{address}/16", "dev", "switch")

    def _archive(self, package):
        """Make a stand-in for Debian's archive, with the one package that an SSH host lacks."""
        folder = self.shared / "apt"
        folder.mkdir()
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True, capture_output=True)
        (file,) = folder.iterdir()
        found = f"Filename: ./{file.name}\nSize: {file.stat().st_size}\n"
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (folder / "Packages").write_text(f"{found}SHA256: {digest}\n{sh('dpkg-deb', '--field', file)}")

    def boot(self, name, address, script, environment=()):
        """Start a host, which runs `script` as root once its sshd is up."""
        disk = self._folder / name
        disk.mkdir()
        given = {"NAME": name, "ADDRESS": address, "DISK": disk, "WHEELS": self._wheels, "SHARED": self.shared}
        given |= {"CHECKOUT": REPOSITORY, "SCRIPT": script, "PATH": PATH, **dict(environment)}
        apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        process = self._stack.enter_context(started(*apart, "bash", "-ec", BOOT, env=given))
        eventually(lambda: psutil.Process(process.pid).children())
        sh("ip", "link", "add", name, "up", "master", "switch", "type", "veth", "peer", "lan", "netns", process.pid)
        eventually(lambda: (disk / "booted").exists() or process.poll())
        assert process.poll() is None
        return Host(process, name, address, disk)

    def ssh_host(self, name, address, public_key):
        """Start a host on which the user "me" can log in with this key, and can use sudo."""
        script = f"""
            useradd --create-home --shell /bin/bash --password '*' me
            install -d -o me ~me/.ssh
            echo '{public_key}' > ~me/.ssh/authorized_keys
            echo 'me ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/me
            echo "127.0.1.1 {name}" >> /etc/hosts
            rm -rf /etc/apt/sources.list.d/*
            echo 'deb [trusted=yes] file:/mnt/shared/apt ./' > /etc/apt/sources.list
            dpkg --remove squashfs-tools > /dev/null 2>&1
            (echo 'echo Welcome'; cat ~me/.bashrc) > /tmp/bashrc && cp /tmp/bashrc ~me/.bashrc
        """
        host = self.boot(name, address, script)
        eventually((host.disk / "tmp/bashrc").exists)
        return host


@contextlib.contextmanager
def lab(folder, address):
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        folder.mkdir()
        yield Lab(stack, folder, address)


def give_cache(home, kinds):
    """Copy into a host's cache what it would build from Debian's archive, which it cannot reach."""
    for kind in kinds:
        shutil.copytree(paths.cache() / kind, home / ".cache/vmsweep" / kind)
    sh("chown", "-R", f"--reference={home}", home / ".cache")


def laptop(monkeypatch, folder):
    """Give the client a home folder, and return its environment, whose PATH has nothing but Python."""
    monkeypatch.setenv("VMSWEEP_CACHE", str(paths.cache()))
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    write(folder / ".ssh/config", "")
    return {"PATH": os.path.dirname(sys.executable), "VMSWEEP_CACHE": f"{folder}/cache", "XDG_CONFIG_HOME": str(folder)}
