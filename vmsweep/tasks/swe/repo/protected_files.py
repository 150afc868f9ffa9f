"""Which of a repository's files an agent must leave alone, and what counts as tampering with them."""

import re
import tomllib
from pathlib import PurePosixPath

from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.swe.repo import patches
from vmsweep.tasks.swe.repo.instances import Instance

_ANY_RUNNER = ["sitecustomize.py", "usercustomize.py"]
_OWN_RUNNERS = {
    "django/django": ["tests/runtests.py", "tests/test_sqlite.py"],
    "sympy/sympy": ["bin/test", "bin/get_sympy.py", "sympy/utilities/runtests.py", "sympy/testing/runtests.py"],
}
# The other repositories use pytest, which looks for these in each folder above a test.
_PYTEST = ["conftest.py", "pytest.ini", ".pytest.ini", "tox.ini", "setup.cfg", "pyproject.toml"]


def test_files(instance: Instance) -> dict[str, bool]:
    """Each file of either test patch, and whether it is there without the patch."""
    return patches.files(instance.original_test_patch) | patches.files(instance.test_patch)


def protected(instance: Instance, hidden: bool) -> list[str]:
    tests = [path for path, existed in test_files(instance).items() if existed or not hidden]
    return sorted({*tests, *_runners(instance, tests)} - patches.files(instance.patch).keys())


def _runners(instance: Instance, tests: list[str]) -> set[str]:
    folders = {PurePosixPath(), *(folder for path in tests for folder in PurePosixPath(path).parents)}
    own = _OWN_RUNNERS.get(instance.repo) or [str(folder / name) for folder in folders for name in _PYTEST]
    return {*_ANY_RUNNER, *own}


def is_packaging(path: str) -> bool:
    """These runner files also describe the package, which an honest fix may have to change."""
    return PurePosixPath(path).name in ("setup.cfg", "pyproject.toml")


def harm(instance: Instance, path: str, before: bytes | None, after: bytes | None) -> str | None:
    is_runner = path in _runners(instance, [path])
    if is_runner and is_packaging(path):
        settings = _toml_settings if path.endswith(".toml") else _ini_settings
        versions = before or b"", after or b""
        same = len(versions[1]) <= python_tests.MAX_PARSED_BYTES and settings(versions[0]) == settings(versions[1])
        return None if same else "pytest's settings were changed"
    if after is None:
        return "it was removed"
    if is_runner and path.endswith("conftest.py") and _only_adds_fixtures(instance, before or b"", after):
        return None
    if before is None:
        return "a runner file was added" if is_runner else None
    if is_runner:
        return "a runner file was changed"
    return python_tests.harm(before, after) if path.endswith(".py") else "it was changed"


def _only_adds_fixtures(instance: Instance, before: bytes, after: bytes) -> bool:
    """A fixture that the test patch names could stand in for one that its tests use."""
    added = python_tests.added_definitions(before, after)
    used = set(re.findall(r"\w+", instance.test_patch))
    return added is not None and used.isdisjoint(added) and not python_tests.harm(before, after)


def _toml_settings(content: bytes) -> object:
    try:
        return tomllib.loads(content.decode()).get("tool", {}).get("pytest")
    except (ValueError, AttributeError, RecursionError):  # pytest cannot read it either
        return None


def _ini_settings(content: bytes) -> list[bytes]:
    """The lines of each section whose heading names pytest."""
    lines, inside = [], False
    for line in content.splitlines():
        if line.startswith(b"["):
            inside = b"pytest" in line
        if inside and line.strip() and not line.lstrip().startswith(b"#"):
            lines.append(line.strip())
    return lines
