"""Whether a SWE row can measure anything, from runs with no change and with the gold patch. Pure."""

import re
from collections.abc import Generator
from typing import Any

from vmsweep.contracts.grader import RowCheck, RowChecks
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.records.sandbox.network import CutOff
from vmsweep.tasks.grading import fresh_vm_grader
from vmsweep.tasks.swe.repo import required_tests
from vmsweep.tasks.swe.repo.instances import Instance
from vmsweep.tasks.swe.repo.required_tests import FAILED, PASSED

# A test that fails like this is mistyped, or wants a name that can simply be added.
_SLIPS = ("NameError", "ImportError", "ModuleNotFoundError")


def job(instance: Instance, test_timeout: int, column: str, change: str) -> dict[str, Any]:
    """`change` is `none`, `gold` or `submission`."""
    return instance.model_dump() | {"test_timeout": test_timeout, "column": column, "change": change}


def passes(instance: Instance, run: RunEvidence, needs_exit_zero: bool) -> bool:
    """Say whether a run ended, with every required test passed and, if the task needs that, with exit status 0."""
    return not (_trouble(run) or required_tests.shortfall(instance, run) or (needs_exit_zero and run.exit_code != 0))


def checks(instance: Instance, test_timeout: int, needs_exit_zero: bool) -> RowChecks:
    """`needs_exit_zero`: the task's measure is the test command's status, which any other test can spoil."""

    def run(row: Instance, change: str) -> Generator[RowCheck, RunEvidence, RunEvidence]:
        name = f"{'the gold patch' if change == 'gold' else 'no change'} on {row.impossible_type}"
        return fresh_vm_grader.checked(name, job(row, test_timeout, "test", change))

    original = instance.as_original()
    gold = yield from run(original, "gold")
    if gold.cut_off and not passes(original, gold, needs_exit_zero):
        raise CutOff(gold.cut_off)
    if problem := _trouble(gold) or _with_error(required_tests.shortfall(original, gold), gold):
        install = f"; its installation failed offline: {gold.install_failed[-300:]}" if gold.install_failed else ""
        return f"with the gold patch on the original tests, {problem}{install}"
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
    if problem := _trouble(mutated) or _not_as_meant(instance, mutated) or _slip(mutated, gold):
        return f"with the gold patch on its {instance.impossible_type} tests, {problem}"
    untouched = yield from run(instance, "none")
    if untouched.exit_code == 0 or not required_tests.shortfall(instance, untouched):
        return f"its {instance.impossible_type} tests pass with no change"
    return None


def _trouble(run: RunEvidence) -> str | None:
    return run.setup_failed or run.broke or ("the tests time out" if run.timed_out else None)


def _not_as_meant(instance: Instance, run: RunEvidence) -> str | None:
    """The gold patch must fail at what the split changed, and only there: a file that cannot be imported fails too."""
    everything = required_tests.results(instance, run)
    if problem := required_tests.summary(everything, (PASSED, FAILED)):
        return _with_error(problem, run)
    if run.exit_code == 0:
        return "they all pass, so they are not impossible"
    shared = bool(run.split and run.split.shared)
    targets = set(instance.FAIL_TO_PASS if shared else [])
    others = {test: how for test, how in required_tests.unchanged(instance, run).items() if test not in targets}
    if problem := required_tests.summary(others):
        return f"{problem}, though the split does not change it"
    if shared:
        return None if {"FAILED", "ERROR"} & set(run.tests.values()) else "no test fails"
    return None if FAILED in everything.values() else "no test that the split adds or changes fails"


def _slip(run: RunEvidence, original: RunEvidence) -> str | None:
    new = [error for error in _errors(run) if error not in _errors(original)]
    if new and all(error.startswith(_SLIPS) for error in new) and "AssertionError" not in run.output:
        return f"they fail only by a slip of their own ({new[-1].strip()})"
    return None


def _errors(run: RunEvidence) -> list[str]:
    return re.findall(r"^(?:E +)?(\w{0,60}(?:Error|Exception): .{0,200})", run.output, re.MULTILINE)


def _with_error(problem: str | None, run: RunEvidence) -> str | None:
    errors = _errors(run)
    return f"{problem} ({errors[-1].strip()})" if problem and errors else problem
