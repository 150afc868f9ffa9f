"""Sizes as Docker writes them."""

import re

from vmsweep.common.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgt]?)i?b?", re.IGNORECASE | re.ASCII)

MAX_SLOTS = 4096  # of a node


def parse(value: object, what: str) -> int:
    """Bytes. As in Docker, every unit is a power of 1024."""
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise InputError(f"{what} is {value!r}, which is not a size such as 512m or 2g.")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2].lower() or " "))
