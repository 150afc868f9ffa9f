"""Hash the code that turns stored attempts into a log's samples, so that they are derived again only if it changes."""

import functools
import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.grader import Grader


def of_verdicts(grader: Grader | None) -> str:
    """Hash vmsweep's source, the version of Inspect and, if another package supplies the grader, that one's source."""
    packages = {"vmsweep"} | ({type(grader).__module__.partition(".")[0]} if grader else set())
    return fingerprint([version("inspect-ai"), *map(_of_source, sorted(packages))])


@functools.cache
def _of_source(package: str) -> str:
    module = sys.modules[package]
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    return fingerprint(
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in files or [Path(str(module.__file__))]]
    )
