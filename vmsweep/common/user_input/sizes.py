"""Parse sizes as Docker writes them, such as 512m or 2g."""

import re

from vmsweep.common.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgt]?)i?b?", re.IGNORECASE | re.ASCII)
_UNIT_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

MAX_SLOTS = 4096  # A node may be asked to run at most this many jobs at once.


def parse(value: object, what: str) -> int:
    """Return a size in bytes. As in Docker, every unit is a power of 1024. An error calls the value `what`."""
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise InputError(f"{what} is {value!r}, which is not a size such as 512m or 2g.")
    return int(float(found[1]) * _UNIT_BYTES[found[2].lower()])
