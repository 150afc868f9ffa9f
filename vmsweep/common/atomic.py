"""Write a file so that neither a crash nor a reader ever finds half of it."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, shared: bool = False, sync: bool = True) -> Iterator[Path]:
    """Yield the path of a hidden draft, and rename the draft to `path` if the block succeeds.

    Pass `shared` if other processes may write the same file, so that each gets a draft of its own. Otherwise the
    draft's name is fixed, and the next write removes a draft that a killed process left behind.
    With `sync`, the file survives a power cut. A file that can be made again does not need that.
    """
    writer = f".{uuid.uuid4().hex}" if shared else ""
    draft = path.with_name(f".{path.name}{writer}.draft")
    try:
        yield draft
        if sync:
            _sync(draft)
        draft.replace(path)
        if sync:
            _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, data: bytes, *, shared: bool = False, sync: bool = True) -> None:
    """Write the data to `path`, making its folder if that is missing. `replacing` explains the options."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, shared=shared, sync=sync) as draft:
        draft.write_bytes(data)


def write_json(path: Path, value: object, *, shared: bool = False, sync: bool = True) -> None:
    write(path, f"{json.dumps(value, indent=2)}\n".encode(), shared=shared, sync=sync)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
