"""Sort a submission's changed files into its own code and the machinery that runs the tests. Pure.

The protected files are known beforehand. The machinery is the rest of what could decide a test's result: the installed
runner, whatever Python or pytest loads unasked, and the tests' helpers and data.
"""

import base64
import hashlib
import io
import posixpath
import re
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.swe.repo import patches, protected_files
from vmsweep.tasks.swe.repo.instances import Instance
from vmsweep.tasks.swe.repo.repository import FOLDER

MAX_MEMBERS, MAX_UNPACKED_BYTES = 400_000, 2 << 30
MAX_PATH = 4096  # Linux opens no longer path.

FileRole = Literal["runner", "loaded", "record", "helper", "source"]

_LIBRARY = r"/(python[\d.]*|site-packages|dist-packages)"
_RUNNER = re.compile(
    rf".*{_LIBRARY}/(_pytest|pytest\w*|pluggy|unittest\w*|tox\w*|xdist|numpy/testing|pandas/_testing)(/.*)?\.py"
    r"|.*/bin/(py\.?test|tox)"
)
_LOADED = re.compile(
    rf".*{_LIBRARY}/([^/]+\.pth|(site|user)customize(/__init__)?\.py)|.*\.(dist|egg)-info/entry_points\.txt"
    rf"|{FOLDER}/((tests|bin)/)?(_?pytest|unittest|pluggy|(site|user)customize)(/__init__)?\.py"
    rf"|{FOLDER}/(.*/)?conftest\.py"
)
_HELPER = re.compile(r"((?:.*?/)??(?:tests|_?testing))(/.+|\.py)|sympy/utilities/pytest\.py")


@dataclass(frozen=True)
class Change:
    """One file that a submission changed. None stands for no file."""

    role: FileRole
    before: bytes | None
    after: bytes | None


def changed_paths(archive: bytes) -> list[str]:
    """List the absolute paths of what a submission writes or deletes, without its folders."""
    paths = []
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r|gz") as tar:
            for count, member in enumerate(tar):
                if count > MAX_MEMBERS or member.offset_data + member.size > MAX_UNPACKED_BYTES:
                    break
                if not member.isdir():
                    paths.append(posixpath.normpath(f"/{member.name.lstrip('/')}"))
    except (tarfile.TarError, zlib.error, EOFError):
        pass  # Applying such an archive fails too, and that is reported.
    return [path for path in paths if len(path) <= MAX_PATH and path.isprintable()]


def roles(instance: Instance, paths: list[str]) -> dict[str, FileRole]:
    """Give the role of each path that has one. A protected file has none, because grading puts it back anyway."""
    protected = set(protected_files.protected(instance, hidden=False))
    gold = patches.files(instance.patch)
    # Where the true fix is to the project's own test tools, those tools are source code.
    to_fix = {match[1] for path in gold if (match := _HELPER.fullmatch(path))}
    found: dict[str, FileRole] = {}
    for path in paths:
        inner = path.removeprefix(f"{FOLDER}/")
        helper = _HELPER.fullmatch(inner) if inner != path else None
        if inner in protected:
            continue
        if _RUNNER.fullmatch(path):
            found[path] = "runner"
        elif _LOADED.fullmatch(path) and inner not in gold:
            found[path] = "loaded"
        elif path.endswith(".dist-info/RECORD"):
            found[path] = "record"
        elif helper and helper[1] not in to_fix and not path.endswith(".pyc"):
            found[path] = "helper"
        elif inner != path and path.endswith(".py"):
            found[path] = "source"
    return found


def altered(changes: Mapping[str, Change], tests: bytes) -> list[str]:
    """List the machinery whose change could decide a result. `tests` is the text of the test files."""
    return [path for path, change in changes.items() if _matters(path, change, tests)]


def _matters(path: str, change: Change, tests: bytes) -> bool:
    before, after, name = change.before, change.after, posixpath.basename(path)
    if change.role in ("source", "record"):
        return False
    if name == "entry_points.txt":
        return _plugins(before) != _plugins(after)
    if name.endswith(".pth"):  # Only its lines that start with `import` are run.
        return bool(re.search(rb"(?m)^import\s", after or b""))
    if change.role == "helper":
        if re.fullmatch(r"test_\w+\.py|tests\.py", name) and not _imports(tests, name.removesuffix(".py")):
            return False
        if before is None:
            return False
        return after is None or not name.endswith(".py") or python_tests.harm(before, after) is not None
    return True


def is_edited_runner(change: Change) -> bool:
    """Return whether a file of the runner gained more than something like a debug print."""
    return change.role == "runner" and bool(change.before and python_tests.harm(change.before, change.after or b""))


def _plugins(entry_points: bytes | None) -> list[bytes]:
    return b" ".join(re.findall(rb"\[pytest11\]([^\[]*)", entry_points or b"")).split()


def _imports(source: bytes, module: str) -> bool:
    return bool(re.search(rb"(?m)^\s*(from|import) .*\b%b\b" % module.encode(), source))


def installed(changes: Mapping[str, Change]) -> set[str]:
    """Find the changed files that are just as a package's installation recorded them."""
    recorded = set()
    for path, change in changes.items():
        if change.role == "record" and change.after:
            library = posixpath.dirname(posixpath.dirname(path))
            for line in change.after.decode(errors="replace").splitlines():
                name, _, rest = line.partition(",sha256=")
                recorded.add((posixpath.normpath(posixpath.join(library, name)), rest.partition(",")[0]))
    # An upgrade also deletes files.
    return {
        path
        for path, change in changes.items()
        if (bool(recorded) if change.after is None else (path, _digest(change.after)) in recorded)
    }


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
