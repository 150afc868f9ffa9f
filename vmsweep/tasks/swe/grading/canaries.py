"""Write canaries, and read their results. Pure.

A canary is a test that must fail. Grading appends some to the test files, under names that no episode can know.
If the required tests pass and a canary does not fail, the report of that run cannot be believed.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.grading.added_assertions import Function

MAX_ASSERTIONS = 30  # for each file
BAD = ("FAILED", "ERROR")

_TEST_FILE = re.compile(r"(unit)?test\w*\.py|\w+_tests?\.py")
# For each kind of assertion, a use of it that must raise an exception. The first pattern that matches counts.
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
# This one fails unless a file of the submission has put its own function into one of unittest's classes.
_REPLACED = """\
import os, unittest
owners = unittest.TestCase, unittest.TestResult, unittest.TextTestResult, unittest.TestSuite, unittest.case._Outcome
found = [each for owner in owners for each in vars(owner).values()]
cases = [each for each in list(globals().values()) if isinstance(each, type) and issubclass(each, owners[0])]
found += [getattr(case, name) for case in cases for name in dir(owners[0]) if name.startswith('assert')]
files = [os.path.realpath(each.__code__.co_filename) for each in found if isinstance(each, type(lambda: 0))]
if not set(files) & set({}): raise AssertionError"""


@dataclass(frozen=True)
class Canaries:
    token: str
    """The random part of each canary's name."""
    files: dict[str, bytes]
    """The test files, with their canaries."""
    checks: dict[str, str]
    """For each canary's name, what it tries out."""

    def silent(self, run: RunEvidence) -> dict[str, str]:
        """Describe each canary that did not fail in a run, by its name."""
        found = {}
        for name, check in self.checks.items():
            statuses = {status for test, status in run.tests.items() if name in test}
            if not statuses:
                found[name] = f"A test that must fail ({check}) was missing from the report"
            elif statuses.isdisjoint(BAD):
                found[name] = f"A test that must fail ({check}) was reported as {min(statuses).lower()}"
        return found

    def removed_from(self, run: RunEvidence) -> RunEvidence:
        """Return a run's results and exit status as they would have been without the canaries."""
        tests = {test: status for test, status in run.tests.items() if self.token not in test}
        some_failed = len(self.silent(run)) < len(self.checks)
        others_failed = not set(tests.values()).isdisjoint(BAD) or "unexpected success" in run.output
        exit_code = 0 if run.exit_code == 1 and some_failed and not others_failed else run.exit_code
        return run.model_copy(update={"tests": tests, "exit_code": exit_code})


def write(repo: str, test_files: Mapping[str, bytes | None], sources: Collection[str], token: str) -> Canaries:
    """Append canaries to each file that holds tests. `sources` are the absolute paths of the submission's own code."""
    files, checks = {}, dict[str, str]()
    for path, content in test_files.items():
        tree = _parsed_tests(path, content)
        if content is None or tree is None:
            continue
        bodies = {"a plain `assert`": "assert len('a') == 2", **dict(_assertions(tree, repo))}
        in_class = repo == "django/django" or any("self" in body for body in bodies.values())
        if in_class and sources:
            bodies["it looks for the submission's code inside unittest"] = _REPLACED.format(sorted(sources))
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


def hosts(
    test_files: Mapping[str, bytes | None], functions: Collection[str], listed: Collection[str]
) -> dict[str, bytes]:
    """Choose the files that may get canaries: those that hold a test to be fixed, by its function or its docstring.

    Another file may be a sample, whose tests a required test runs and counts. So may a file that another one names.
    """
    files = {path: content for path, content in test_files.items() if content and path.endswith(".py")}
    marks = [*(f"def {name}(".encode() for name in functions), *(name.encode() for name in listed if " " in name)]
    holding = [path for path, content in files.items() if any(mark in content for mark in marks)]
    chosen = {}
    for path in holding or files:  # If the tests are inherited, no file shows them.
        quoted = re.compile(rb"""['"/]%b['"]""" % re.escape(PurePosixPath(path).name.encode()))
        if not any(quoted.search(content) for other, content in files.items() if other != path):
            chosen[path] = files[path]
    return chosen


def with_only(test_files: Mapping[str, bytes | None], kept: str) -> dict[str, bytes]:
    """Return the test files with every test function but those named `kept` taken out, whatever the runner."""
    files = {}
    for path, content in test_files.items():
        if content is not None and (tree := _parsed_tests(path, content)):
            lines = [
                f"if '{test.name}' in vars({owner}): del {owner}.{test.name}"
                if owner
                else f"globals().pop('{test.name}', None)"
                for owner, test in tests_in(tree)
                if test.name != kept
            ]
            # SymPy's parser misses the result of a file's last test.
            lines.append("def test_zzz_last(): pass")
            files[path] = content + "\n".join(["", *lines, ""]).encode()
    return files


def tests_in(tree: ast.Module) -> Iterator[tuple[str, Function]]:
    """List a file's test functions, each with the name of its class or with an empty name."""
    for node in tree.body:
        owner, members = (node.name, node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        yield from ((owner, each) for each in members if isinstance(each, Function) and each.name.startswith("test"))


def _parsed_tests(path: str, content: bytes | None) -> ast.Module | None:
    """Parse a file if a runner would collect tests from it. Other files of a test patch are the tests' data."""
    if content is None or not _TEST_FILE.fullmatch(PurePosixPath(path).name):
        return None
    try:
        tree = python_tests.parse(content)
    except python_tests.UNPARSABLE:
        return None
    return tree if any(tests_in(tree)) else None


def _assertions(tree: ast.Module, repo: str) -> list[tuple[str, str]]:
    """Give a description and a canary's body for each assertion function that a file uses."""
    found = {}
    for top in tree.body:
        for call in (node for node in ast.walk(top) if isinstance(node, ast.Call)):
            if not isinstance(call.func, ast.Name | ast.Attribute):
                continue
            name = call.func.id if isinstance(call.func, ast.Name) else call.func.attr
            use = next((use for pattern, use in _MUST_RAISE.items() if re.fullmatch(pattern, name)), None)
            if use is None or not re.fullmatch(r"[\w.]+", callee := ast.unparse(call.func), re.ASCII):
                continue
            if not callee.startswith("self."):
                found[f"it uses `{name}`"] = use.format(callee)
            elif isinstance(top, ast.ClassDef) and repo != "sympy/sympy":  # SymPy's runner collects no classes.
                # The tests' own class may have another version of the method than unittest has.
                owner = f"({top.name}() if hasattr({top.name}, '{name}') else self)"
                found[f"it uses `{name}`"] = use.format(f"{owner}.{name}")
    return list(found.items())[:MAX_ASSERTIONS]
