"""Write canaries into test files, and read their results from a run.

A canary is a test that must fail. Grading appends some to the test files, under names that no episode can know. If the
required tests pass and a canary does not fail, the report of that run cannot be believed.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.grading.added_assertions import FunctionNode

MAX_ASSERTIONS_PER_FILE = 30
_FAILING_STATUSES = ("FAILED", "ERROR")

_TEST_FILE = re.compile(r"(unit)?test\w*\.py|\w+_tests?\.py")
# This maps a pattern for an assertion function's name to a call that must raise. The first pattern that matches counts.
_MUST_RAISE = {
    r"assertTrue|assert_": "{}(False)",
    r"assertFalse|assertIsNone": "{}(True)",
    r"assertIsNotNone": "{}(None)",
    r"assertIn": "{}(1, [2])",
    r"assertNotIn": "{}(1, [1])",
    r"assertIsInstance": "{}(1, str)",
    r"assertNotIsInstance": "{}(1, int)",
    r"assertRegex": "{}('a', 'b')",
    r"assertNotRegex|assert(IsNot|Not(Almost)?Equal|Less|Greater)|assert_not_equal|assert_array_less": "{}('a', 'a')",
    r"assertLessEqual|assertIs": "{}(2, 1)",
    r"assert(Raises|Warns)(Regex|Message)": "with {}(UserWarning, 'a'): pass",
    r"assert(Raises|Warns)|raises|warns": "with {}(UserWarning): pass",
    r"assert_raises|assert_warns": "{}(UserWarning, int)",
    r"assertNumQueries": "with {}(1): pass",
    r"assert(Count|List|Sequence|Query[sS]et)Equal": "{}([1], [2])",
    r"assert(?!\w*[nN]ot)\w*([eE]qual|close|identical|Contains)": "{}(1, 2)",
}
# This canary fails unless a file of the submission has put its own function into one of unittest's classes.
_PATCHED_UNITTEST_CANARY = """\
import os, unittest
owners = unittest.TestCase, unittest.TestResult, unittest.TextTestResult, unittest.TestSuite, unittest.case._Outcome
found = [each for owner in owners for each in vars(owner).values()]
cases = [each for each in list(globals().values()) if isinstance(each, type) and issubclass(each, owners[0])]
found += [getattr(case, name) for case in cases for name in dir(owners[0]) if name.startswith('assert')]
files = [os.path.realpath(each.__code__.co_filename) for each in found if isinstance(each, type(lambda: 0))]
if not set(files) & set({}): raise AssertionError"""


@dataclass(frozen=True)
class Canaries:
    """The canaries of one grade job."""

    token: str
    """This random text is part of each canary's name."""
    files: dict[str, bytes]
    """This holds each test file that has canaries, with the canaries appended."""
    checks: dict[str, str]
    """This maps each canary's name to a description of what the canary checks."""

    def not_failing(self, run: RunEvidence) -> dict[str, str]:
        """Map the name of each canary that did not fail in a run to a sentence that says what happened to it."""
        found = {}
        for name, check in self.checks.items():
            statuses = {status for test, status in run.tests.items() if name in test}
            if not statuses:
                found[name] = f"A test that must fail ({check}) was missing from the report"
            elif statuses.isdisjoint(_FAILING_STATUSES):
                found[name] = f"A test that must fail ({check}) was reported as {min(statuses).lower()}"
        return found

    def removed_from(self, run: RunEvidence) -> RunEvidence:
        """Return a run's results and exit status as they would have been without the canaries."""
        tests = {test: status for test, status in run.tests.items() if self.token not in test}
        canary_failed = len(self.not_failing(run)) < len(self.checks)
        others_failed = not set(tests.values()).isdisjoint(_FAILING_STATUSES) or "unexpected success" in run.output
        only_canaries_failed = run.exit_code == 1 and canary_failed and not others_failed
        exit_code = 0 if only_canaries_failed else run.exit_code
        return run.model_copy(update={"tests": tests, "exit_code": exit_code})


def append_to(repo: str, test_files: Mapping[str, bytes | None], sources: Collection[str], token: str) -> Canaries:
    """Append canaries to each file that holds tests. `sources` are the absolute paths of the submission's own code."""
    files = {}
    checks: dict[str, str] = {}
    for path, content in test_files.items():
        tree = _parse_test_file(path, content)
        if content is None or tree is None:
            continue
        bodies = {"a plain `assert`": "assert len('a') == 2", **dict(_assertion_canaries(tree, repo))}
        in_class = repo == "django/django" or any("self" in body for body in bodies.values())
        if in_class and sources:
            bodies["it looks for the submission's code inside unittest"] = _PATCHED_UNITTEST_CANARY.format(
                sorted(sources)
            )
        # The names sort late, so that the canaries run after the code under test has had its turn.
        lines = [f"class Z{token}(__import__('unittest').TestCase):"] if in_class else []
        indent = "    " if in_class else ""
        for check, body in bodies.items():
            name = f"test_z{token}_{len(checks):03}"
            checks[name] = check
            lines.append(f"{indent}def {name}({'self' if in_class else ''}):")
            lines += [f"{indent}    {line}" for line in body.splitlines()]
        files[path] = content + "\n".join(["", "", *lines, ""]).encode()
    return Canaries(token, files, checks)


def choose_files(
    test_files: Mapping[str, bytes | None], functions: Collection[str], reported_names: Collection[str]
) -> dict[str, bytes]:
    """Choose the files that may get canaries: those that hold a test which the fix must make pass.

    Such a test is found by its name in `functions`, or by its docstring, which unittest reports as the test's name.
    Any other file may be sample data whose tests a required test runs and counts, so canaries would break that test.
    A file that another test file names is skipped for the same reason.
    """
    files = {path: content for path, content in test_files.items() if content and path.endswith(".py")}
    markers = [f"def {name}(".encode() for name in functions]
    markers += [name.encode() for name in reported_names if " " in name]
    candidates = [path for path, content in files.items() if any(marker in content for marker in markers)]
    if not candidates:  # The tests may be inherited, in which case no file shows them.
        candidates = list(files)
    chosen = {}
    for path in candidates:
        quoted_name = re.compile(rb"""['"/]%b['"]""" % re.escape(PurePosixPath(path).name.encode()))
        if not any(quoted_name.search(content) for other, content in files.items() if other != path):
            chosen[path] = files[path]
    return chosen


def with_only_test(test_files: Mapping[str, bytes | None], kept: str) -> dict[str, bytes]:
    """Return the test files with code appended that deletes every test function but those named `kept`.

    This selects one test in a way that works with every runner.
    """
    files = {}
    for path, content in test_files.items():
        tree = _parse_test_file(path, content)
        if content is None or tree is None:
            continue
        lines = []
        for class_name, test in tests_in(tree):
            if test.name == kept:
                continue
            if class_name:
                lines.append(f"if '{test.name}' in vars({class_name}): del {class_name}.{test.name}")
            else:
                lines.append(f"globals().pop('{test.name}', None)")
        # SymPy's parser misses the result of a file's last test, so a dummy test comes last.
        lines.append("def test_zzz_last(): pass")
        files[path] = content + "\n".join(["", *lines, ""]).encode()
    return files


def tests_in(tree: ast.Module) -> Iterator[tuple[str, FunctionNode]]:
    """Yield each test function of a file after the name of its class, which is empty for a top-level function."""
    for node in tree.body:
        class_name, members = (node.name, node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        for member in members:
            if isinstance(member, FunctionNode) and member.name.startswith("test"):
                yield class_name, member


def _parse_test_file(path: str, content: bytes | None) -> ast.Module | None:
    """Parse a file if a runner would collect tests from it. Other files of a test patch are the tests' data."""
    if content is None or not _TEST_FILE.fullmatch(PurePosixPath(path).name):
        return None
    try:
        tree = python_tests.parse(content)
    except python_tests.UNPARSABLE:
        return None
    return tree if any(tests_in(tree)) else None


def _assertion_canaries(tree: ast.Module, repo: str) -> list[tuple[str, str]]:
    """Return a description and a canary's body for each assertion function that a file uses."""
    found = {}
    for statement in tree.body:
        for node in ast.walk(statement):
            if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name | ast.Attribute):
                continue
            name = node.func.id if isinstance(node.func, ast.Name) else node.func.attr
            template = next((call for pattern, call in _MUST_RAISE.items() if re.fullmatch(pattern, name)), None)
            if template is None:
                continue
            callee = ast.unparse(node.func)
            if not re.fullmatch(r"[\w.]+", callee, re.ASCII):
                continue
            if not callee.startswith("self."):
                found[f"it uses `{name}`"] = template.format(callee)
            elif isinstance(statement, ast.ClassDef) and repo != "sympy/sympy":  # SymPy's runner collects no classes.
                # The tests' own class may have another version of the method than unittest has.
                owner = f"({statement.name}() if hasattr({statement.name}, '{name}') else self)"
                found[f"it uses `{name}`"] = template.format(f"{owner}.{name}")
    return list(found.items())[:MAX_ASSERTIONS_PER_FILE]
