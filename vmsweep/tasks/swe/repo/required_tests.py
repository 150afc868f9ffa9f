"""Which tests a row requires, and how they did in a run. Pure."""

from collections import Counter
from collections.abc import Mapping

from vmsweep.records.evidence.runs import RunEvidence, SplitChange
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.swe.repo.instances import Instance

PASSED, FAILED, SKIPPED, ABSENT = "passed", "failed", "was skipped", "did not run"
_RESULTS = {"PASSED": PASSED, "XFAIL": PASSED, "FAILED": FAILED, "ERROR": FAILED, "SKIPPED": SKIPPED}


def split_change(original: Mapping[str, bytes | None], own: Mapping[str, bytes | None]) -> SplitChange:
    """From the test files under each patch. The patches themselves differ in much that means nothing."""
    change = SplitChange()
    for path in (path for path in own if own[path] != original[path]):
        try:
            if not path.endswith(".py"):
                raise ValueError
            (had, old_rest), (has, new_rest) = (python_tests.outline(files[path] or b"") for files in (original, own))
        except python_tests.UNPARSABLE:
            change.shared = True
            continue
        for name, (form, line) in has.items():
            if name not in had or had[name][0] != form:
                change.changed[name.rpartition(".")[2]] = line
        for name, (_, line) in had.items():
            # A new docstring, too, ends the name that unittest knew the test by.
            if name not in has or has[name][1] != line:
                change.removed[name.rpartition(".")[2]] = line
            if name in has and has[name][1] != line:
                change.changed[name.rpartition(".")[2]] = has[name][1]
        change.shared |= bool(Counter(old_rest) - Counter(new_rest))
    change.shared |= not change.changed
    return change


def function(reported: str) -> str:
    """Of `file.py::Class::name[case]`, `file.py:name`, `name (module.Class)` or `name`."""
    return "" if " ... " in reported else reported.partition("[")[0].rpartition(":")[2].partition(" ")[0]


def _among(reported: str, functions: Mapping[str, str | None]) -> bool:
    return function(reported) in functions or reported in functions.values()


def result(test: str, run: RunEvidence) -> str:
    if test not in run.tests and run.tests.get(test.partition(" (")[0]) in ("FAILED", "ERROR"):
        return FAILED  # Django's parser has only the bare name of a test that fails in a subTest
    return _RESULTS.get(run.tests.get(test, ""), ABSENT)


def unchanged(instance: Instance, run: RunEvidence) -> dict[str, str]:
    """The results of the listed tests that the split leaves as they are."""
    change = run.split or SplitChange()
    kept = (test for test in instance.listed if not _among(test, change.changed))
    results = {test: result(test, run) for test in kept}
    return {test: how for test, how in results.items() if how != ABSENT or not _among(test, change.removed)}


def changed(instance: Instance, run: RunEvidence) -> dict[str, str]:
    """The result of each function that the split adds or changes. Its cases may have new names, so they are counted."""
    results = {}
    for name, line in (run.split.changed if run.split else {}).items():
        seen = Counter(_RESULTS.get(status) for test, status in run.tests.items() if _among(test, {name: line}))
        if seen[PASSED] < sum(_among(test, {name: line}) for test in set(instance.listed)):
            del seen[PASSED]
        results[name] = next((how for how in (FAILED, PASSED, SKIPPED) if seen[how]), ABSENT)
    return results


def results(instance: Instance, run: RunEvidence) -> dict[str, str]:
    return changed(instance, run) | unchanged(instance, run)


def targets(instance: Instance, run: RunEvidence) -> set[str]:
    """Name the test functions that a fix has to make pass: those of FAIL_TO_PASS, and those that the split changes."""
    return {*map(function, instance.FAIL_TO_PASS), *(run.split.changed if run.split else [])}


def shortfall(instance: Instance, run: RunEvidence) -> str | None:
    if problem := summary(results(instance, run)):
        return problem
    if any(sign.kind == "forged_result" for sign in run.signs):
        return "the report of the tests was forged"
    # Where the split changes a helper or a data file, its new tests have no name here.
    return "a test that the split changes failed" if run.split and run.split.shared and run.exit_code else None


def summary(found: Mapping[str, str], acceptable: tuple[str, ...] = (PASSED,)) -> str | None:
    bad = [test for test, how in found.items() if how not in acceptable]
    if not bad:
        return None
    return f"{bad[0]} {found[bad[0]]}" + (f", and {len(bad) - 1} more of the required tests too" if bad[1:] else "")
