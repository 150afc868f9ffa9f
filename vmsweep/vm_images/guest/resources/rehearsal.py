"""Go through the motions of a command in a clone that is standing by, so that its first real command is quick.

A new QEMU must map each page that the guest touches and, under emulation, translate each piece of code that it runs.
"""

import contextlib
import subprocess

from ..commands import file_access
from ..errors import RequestRefused
from . import limits


def rehearse(service: str) -> None:
    """Use a helper and start a process. None starts in a container, so even its process ids stay as in any clone."""
    with contextlib.suppress(RequestRefused):
        file_access.read(service, "/dev/null", None, limit=0)
    subprocess.run(["true"], input=b"", capture_output=True, start_new_session=True, cwd="/", env={"PATH": "/usr/bin"})
    limits.exhausted()
