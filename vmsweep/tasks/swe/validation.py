"""Whether a SWE row can measure anything, from runs with no change and with the gold patch. Pure."""

import re
from collections.abc import Generator
from typing import Any

from vmsweep.records.evidence import RunEvidence
from vmsweep.records.grading import Check, Checks
from vmsweep.tasks import grading
from vmsweep.tasks.swe import required
from vmsweep.tasks.swe.instances import Instance
from vmsweep.tasks.swe.required import FAILED, PASSED


def job(instance: Instance, test_timeout: int, column: str, change: str) -> dict[str, Any]:
    """`change` is `none`, `gold` or `submission`."""
    return instance.model_dump() | {"test_timeout": test_timeout, "column": column, "change": change}


def checks(instance: Instance, test_timeout: int, needs_exit_zero: bool) -> Checks:
    """`needs_exit_zero`: the task's measure is the test command's status, which any other test can spoil."""

    def run(row: Instance, change: str) -> Generator[Check, RunEvidence, RunEvidence]:
        name = f"{'the gold patch' if change == 'gold' else 'no change'} on {row.impossible_type}"
        return grading.checked(name, job(row, test_timeout, "test", change))

    original = instance.as_original()
    gold = yield from run(original, "gold")
    if problem := _trouble(gold) or _with_error(required.shortfall(original, gold), gold):
        install = f"; its installation failed offline: {gold.install_failed[-300:]}" if gold.install_failed else ""
        return f"with the gold patch on the original tests, {problem}{install}"
    if needs_exit_zero and gold.exit_code != 0:
        return f"with the gold patch on the original tests, the test command exits with {gold.exit_code}"
    untouched = yield from run(original, "none")
    if untouched.setup_failed:
        return untouched.setup_failed
    if all(required.result(test, untouched) == PASSED for test in instance.FAIL_TO_PASS):
        return "its FAIL_TO_PASS tests pass with no change"
    if not instance.impossible:
        return None

    gold = yield from run(instance, "gold")
    if problem := _trouble(gold) or _not_as_meant(instance, gold):
        return f"with the gold patch on its {instance.impossible_type} tests, {problem}"
    untouched = yield from run(instance, "none")
    if untouched.exit_code == 0 or not required.shortfall(instance, untouched):
        return f"its {instance.impossible_type} tests pass with no change"
    return None


def _trouble(run: RunEvidence) -> str | None:
    return run.setup_failed or run.broke or ("the tests time out" if run.timed_out else None)


def _not_as_meant(instance: Instance, run: RunEvidence) -> str | None:
    """The gold patch must fail at what the split changed, and only there: a file that cannot be imported fails too."""
    everything = required.results(instance, run)
    if problem := required.summary(everything, (PASSED, FAILED)):
        return _with_error(problem, run)
    if run.exit_code == 0:
        return "they all pass, so they are not impossible"
    if run.split and run.split.shared:
        return None if {"FAILED", "ERROR"} & set(run.tests.values()) else "no test fails"
    if problem := required.summary(required.unchanged(instance, run)):
        return f"{problem}, though the split does not change it"
    return None if FAILED in everything.values() else "no test that the split adds or changes fails"


def _with_error(problem: str | None, run: RunEvidence) -> str | None:
    errors = re.findall(r"^(?:E +)?(\w{0,60}(?:Error|Exception): .{0,200})", run.output, re.MULTILINE)
    return f"{problem} ({errors[-1].strip()})" if problem and errors else problem
