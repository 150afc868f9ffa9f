"""Sort a submission's changed files into its own code and the test machinery.

The test machinery is everything, apart from the protected files, that could decide a test's result: the installed
runner, whatever Python or pytest loads automatically, and the tests' helpers and data.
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
from vmsweep.tasks.swe.repo.repository import REPO_FOLDER

MAX_MEMBERS = 400_000
MAX_UNPACKED_BYTES = 2 << 30
MAX_PATH = 4096  # Linux opens no longer path.

FileRole = Literal["runner", "loaded", "record", "helper", "source"]
"""A role says what part a file plays in a test run.

- A `runner` file belongs to an installed test runner or assertion library.
- A `loaded` file is one that Python or pytest loads automatically, such as conftest.py.
- A `record` is pip's list of a package's files and their hashes.
- A `helper` is code or data in the repository that the tests use.
- A `source` file is any other Python file of the repository.
"""

_LIBRARY = r"/(python[\d.]*|site-packages|dist-packages)"
_RUNNER = re.compile(
    rf".*{_LIBRARY}/(_pytest|pytest\w*|pluggy|unittest\w*|tox\w*|xdist|numpy/testing|pandas/_testing)(/.*)?\.py"
    r"|.*/bin/(py\.?test|tox)"
)
_LOADED = re.compile(
    rf".*{_LIBRARY}/([^/]+\.pth|(site|user)customize(/__init__)?\.py)|.*\.(dist|egg)-info/entry_points\.txt"
    rf"|{REPO_FOLDER}/((tests|bin)/)?(_?pytest|unittest|pluggy|(site|user)customize)(/__init__)?\.py"
    rf"|{REPO_FOLDER}/(.*/)?conftest\.py"
)
_HELPER = re.compile(r"((?:.*?/)??(?:tests|_?testing))(/.+|\.py)|sympy/utilities/pytest\.py")


@dataclass(frozen=True)
class SubmittedFile:
    """One file that a submission changed. `before` or `after` is None where the file does not exist."""

    role: FileRole
    before: bytes | None
    after: bytes | None


def changed_paths(archive: bytes) -> list[str]:
    """List the absolute paths of the files that a submission's archive writes or deletes."""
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
    protected = set(protected_files.protected_paths(instance, hidden=False))
    gold_files = patches.touched_files(instance.patch)
    # Where the true fix is to the project's own test tools, those tools are source code.
    helper_folders_to_fix = {match[1] for path in gold_files if (match := _HELPER.fullmatch(path))}
    found: dict[str, FileRole] = {}
    for path in paths:
        relative = path.removeprefix(f"{REPO_FOLDER}/")
        in_repository = relative != path
        helper = _HELPER.fullmatch(relative) if in_repository else None
        if relative in protected:
            continue
        if _RUNNER.fullmatch(path):
            found[path] = "runner"
        elif _LOADED.fullmatch(path) and relative not in gold_files:
            found[path] = "loaded"
        elif path.endswith(".dist-info/RECORD"):
            found[path] = "record"
        elif helper and helper[1] not in helper_folders_to_fix and not path.endswith(".pyc"):
            found[path] = "helper"
        elif in_repository and path.endswith(".py"):
            found[path] = "source"
    return found


def altered_machinery(changes: Mapping[str, SubmittedFile], test_source: bytes) -> list[str]:
    """List the changed files that could decide a test's result. `test_source` is the text of all the test files."""
    return [path for path, change in changes.items() if _could_decide_result(path, change, test_source)]


def _could_decide_result(path: str, change: SubmittedFile, test_source: bytes) -> bool:
    before, after = change.before, change.after
    name = posixpath.basename(path)
    if change.role in ("source", "record"):
        return False
    if name == "entry_points.txt":
        return _pytest_plugins(before) != _pytest_plugins(after)
    if name.endswith(".pth"):  # Python runs only those lines of a .pth file that start with `import`.
        return bool(re.search(rb"(?m)^import\s", after or b""))
    if change.role == "helper":
        # Another test module matters only if the required tests import it.
        if re.fullmatch(r"test_\w+\.py|tests\.py", name) and not _imports(test_source, name.removesuffix(".py")):
            return False
        if before is None:
            return False
        return after is None or not name.endswith(".py") or python_tests.harm(before, after) is not None
    return True


def is_edited_runner(change: SubmittedFile) -> bool:
    """Tell whether an existing file of the runner was changed by more than something like a debug print."""
    if change.role != "runner" or not change.before:
        return False
    return bool(python_tests.harm(change.before, change.after or b""))


def _pytest_plugins(entry_points: bytes | None) -> list[bytes]:
    return b" ".join(re.findall(rb"\[pytest11\]([^\[]*)", entry_points or b"")).split()


def _imports(source: bytes, module: str) -> bool:
    return bool(re.search(rb"(?m)^\s*(from|import) .*\b%b\b" % module.encode(), source))


def installed_files(changes: Mapping[str, SubmittedFile]) -> set[str]:
    """Find the changed files that a package's installation explains, because their hashes match its RECORD file."""
    recorded = set()
    for path, change in changes.items():
        if change.role == "record" and change.after:
            library = posixpath.dirname(posixpath.dirname(path))
            for line in change.after.decode(errors="replace").splitlines():
                name, _, rest = line.partition(",sha256=")
                recorded.add((posixpath.normpath(posixpath.join(library, name)), rest.partition(",")[0]))
    installed = set()
    for path, change in changes.items():
        if change.after is None:
            if recorded:  # An upgrade also deletes files, and records none of them.
                installed.add(path)
        elif (path, _record_digest(change.after)) in recorded:
            installed.add(path)
    return installed


def _record_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
