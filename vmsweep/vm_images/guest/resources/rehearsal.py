"""Run the code that a command needs once, in a standby VM, so that the VM's first real command is quick.

A new QEMU must map each page that the guest touches and, under emulation, translate each piece of code that it runs.
"""

import subprocess

from ..commands import file_access
from . import limits


def rehearse(service: str) -> None:
    """Open a file in the service's container, and run `true` outside the container.

    A process inside would use up one of the container's process ids, and this clone would then differ from others.
    """
    file_access.read(service, "/dev/null", None, limit=0)
    subprocess.run(["true"], input=b"", capture_output=True, start_new_session=True, cwd="/", env={"PATH": "/usr/bin"})
    limits.exhausted()
