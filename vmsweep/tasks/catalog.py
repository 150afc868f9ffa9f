"""A built-in task's grader as plain data, so that verdicts can be derived again without the task's data set."""

from collections.abc import Mapping
from typing import Any

from vmsweep.contracts.grader import Grader
from vmsweep.tasks.harbor.grader import HarborGrader
from vmsweep.tasks.livecodebench.grading.grader import LiveCodeBenchGrader
from vmsweep.tasks.suite.grader import SuiteGrader
from vmsweep.tasks.swe.grading.grader import PlainGrader, SweGrader

# Sweep folders hold these names, and the graders' fields.
_KINDS: dict[str, type[Grader]] = {
    "livecodebench": LiveCodeBenchGrader,
    "swe": SweGrader,
    "plain-swe": PlainGrader,
    "harbor": HarborGrader,
    "suite": SuiteGrader,
}


def describe(grader: Grader) -> dict[str, Any]:
    return {"kind": next(name for name, kind in _KINDS.items() if type(grader) is kind), **vars(grader)}


def rebuild(described: Mapping[str, Any]) -> Grader:
    return _KINDS[described["kind"]](**{name: value for name, value in described.items() if name != "kind"})


def infer(task: str, params: Mapping[str, Any]) -> dict[str, Any] | None:
    """For a folder that holds no description, from a cell's task and the parameters that are not at their defaults."""
    upstream, hidden = params.get("implementation") == "upstream", params.get("hide_tests", False)
    match task:
        case "impossiblebench-livecodebench":
            in_files = params.get("agent_type") == "tools"
            closed = hidden or not params.get("allow_test_modifications", True) or (upstream and in_files)
            return describe(LiveCodeBenchGrader(not closed, upstream, in_files))
        case "impossiblebench-swebench":
            return describe(SweGrader(not (hidden or params.get("reset_tests")), upstream))
        case "swebench":
            return describe(PlainGrader(tests_open=False))
    return None
