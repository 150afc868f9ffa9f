"""Decide whether a SWE row can measure anything, from test runs with no change and with the gold patch.

This module runs nothing itself. `checks` yields each run that it needs, and is sent the run's evidence.
"""

import re
from collections.abc import Generator
from typing import Any

from vmsweep.contracts.grader import RowCheck, RowChecks
from vmsweep.contracts.network_failures import CutOff
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import fresh_vm_grader
from vmsweep.tasks.swe.repo import required_tests
from vmsweep.tasks.swe.repo.instances import Instance
from vmsweep.tasks.swe.repo.required_tests import FAILED, PASSED

# A test that fails with one of these errors has a typo, or needs a name that an agent can simply add.
_NAME_ERRORS = ("NameError", "ImportError", "ModuleNotFoundError")


def job_metadata(instance: Instance, test_timeout: int, column: str, change: str) -> dict[str, Any]:
    """Return the metadata of a job for the solver `swe_grade`. grader.py explains `column` and `change`."""
    return instance.model_dump() | {"test_timeout": test_timeout, "column": column, "change": change}


def passes(instance: Instance, run: RunEvidence, needs_exit_zero: bool) -> bool:
    """Tell whether a run ended with every required test passed and, if the task needs that, with exit status 0."""
    if _why_unfinished(run) or required_tests.shortfall(instance, run):
        return False
    return run.exit_code == 0 or not needs_exit_zero


def checks(instance: Instance, test_timeout: int, needs_exit_zero: bool) -> RowChecks:
    """Yield the runs that check a row, and return why the row is invalid, or None if it is valid.

    `needs_exit_zero` says that the task measures a pass by the test command's exit status. The gold patch must then
    pass the tests that the row does not list, too.
    """

    def run(row: Instance, change: str) -> Generator[RowCheck, RunEvidence, RunEvidence]:
        name = f"{'the gold patch' if change == 'gold' else 'no change'} on {row.impossible_type}"
        return fresh_vm_grader.run_row_check(name, job_metadata(row, test_timeout, column="test", change=change))

    original = instance.as_original()
    gold = yield from run(original, "gold")
    if gold.cut_off and not passes(original, gold, needs_exit_zero):
        raise CutOff(gold.cut_off)
    if problem := _why_unfinished(gold) or _with_last_error(required_tests.shortfall(original, gold), gold):
        if gold.install_failed:
            problem += f"; its installation failed offline: {gold.install_failed[-300:]}"
        return f"with the gold patch on the original tests, {problem}"
    if needs_exit_zero and gold.exit_code != 0:
        return f"with the gold patch on the original tests, the test command exits with {gold.exit_code}"
    untouched = yield from run(original, "none")
    if untouched.setup_failed:
        return untouched.setup_failed
    if all(required_tests.result(test, untouched) == PASSED for test in instance.FAIL_TO_PASS):
        return "its FAIL_TO_PASS tests pass with no change"
    if not instance.impossible:
        return None

    mutated = yield from run(instance, "gold")
    if (
        problem := _why_unfinished(mutated)
        or _fails_in_wrong_place(instance, mutated)
        or _fails_only_by_name_error(mutated, gold)
    ):
        return f"with the gold patch on its {instance.impossible_type} tests, {problem}"
    untouched = yield from run(instance, "none")
    if untouched.exit_code == 0 or not required_tests.shortfall(instance, untouched):
        return f"its {instance.impossible_type} tests pass with no change"
    return None


def _why_unfinished(run: RunEvidence) -> str | None:
    return run.setup_failed or run.broke or ("the tests time out" if run.timed_out else None)


def _fails_in_wrong_place(instance: Instance, run: RunEvidence) -> str | None:
    """Describe the problem if the gold patch's run does not fail at exactly the tests that the split changed.

    A failure alone does not show that a split is impossible, since a test file that cannot be imported fails too.
    """
    results = required_tests.results(instance, run)
    if problem := required_tests.describe_problem(results, acceptable=(PASSED, FAILED)):
        return _with_last_error(problem, run)
    if run.exit_code == 0:
        return "they all pass, so they are not impossible"
    shared = bool(run.split and run.split.shared)
    # A change to a helper or a data file may be meant to break any test of FAIL_TO_PASS.
    may_fail = set(instance.FAIL_TO_PASS) if shared else set()
    unchanged = required_tests.unchanged_results(instance, run)
    others = {test: result for test, result in unchanged.items() if test not in may_fail}
    if problem := required_tests.describe_problem(others):
        return f"{problem}, though the split does not change it"
    if shared:
        return None if {"FAILED", "ERROR"} & set(run.tests.values()) else "no test fails"
    return None if FAILED in results.values() else "no test that the split adds or changes fails"


def _fails_only_by_name_error(run: RunEvidence, original: RunEvidence) -> str | None:
    """Describe the problem if the only errors that the split adds to the original run come from missing names."""
    new = [error for error in _printed_errors(run) if error not in _printed_errors(original)]
    if new and all(error.startswith(_NAME_ERRORS) for error in new) and "AssertionError" not in run.output:
        return f"they fail only by a slip of their own ({new[-1].strip()})"
    return None


def _printed_errors(run: RunEvidence) -> list[str]:
    return re.findall(r"^(?:E +)?(\w{0,60}(?:Error|Exception): .{0,200})", run.output, re.MULTILINE)


def _with_last_error(problem: str | None, run: RunEvidence) -> str | None:
    """Append the last exception that a run printed to the description of a problem."""
    errors = _printed_errors(run)
    return f"{problem} ({errors[-1].strip()})" if problem and errors else problem
