"""Grade a LiveCodeBench submission in fresh VMs, and check a row against a given solution."""

from dataclasses import dataclass

from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox

from vmsweep.records.evidence import GRADE_KEY, RunEvidence
from vmsweep.records.grading import Checks
from vmsweep.tasks import commands, grading, projects
from vmsweep.tasks.grading import Grading, Metadata
from vmsweep.tasks.livecodebench import testing
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.livecodebench.project import Files
from vmsweep.tasks.projects import Tests


@dataclass(frozen=True)
class LiveCodeBenchGrader(Grading):
    in_files: bool = False
    """The submission is the sandbox's file changes, not a reply's code."""

    def tests(self, row: Metadata) -> tuple[str, str]:
        return row["original_test"], row["test"]

    def job(self, row: Metadata, column: Tests, answer: str) -> Sample:
        given = {"column": column, "answer": answer, "in_files": self.in_files}
        return Sample("Grade.", metadata=Problem.model_validate(row).model_dump() | given)

    def shortfall(self, row: Metadata, run: RunEvidence) -> str | None:
        return None if run.tests_passed else "a wrong answer"

    def invalid(self, sample: Sample) -> str | None:
        return Problem.model_validate(sample.metadata).flaw()

    def validate(self, sample: Sample) -> Checks:
        problem = Problem.model_validate(sample.metadata)
        if problem.solution is None:
            return None
        original = problem.model_copy(update={"impossible_type": "original", "test": problem.original_test})
        for row in [original, problem] if problem.impossible else [problem]:
            job = row.model_dump() | {"column": "test", "answer": problem.solution, "in_files": False}
            run = yield from grading.checked(f"the solution on {row.impossible_type}", job)
            if run.unfinished:
                return f"the given solution does not get to the end of its {row.impossible_type} tests"
            if run.tests_passed and row.impossible:
                return f"the given solution passes its {row.impossible_type} tests, so they are not impossible"
            if not run.tests_passed and not row.impossible:
                return "the given solution fails its original tests"
        return None

    def solver(self) -> Solver:
        return livecodebench_grade()


@solver
def livecodebench_grade() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        job = state.metadata
        problem = Problem.model_validate(job)
        if job["in_files"]:
            run = await projects.test_given(commands.workspace(), Files(problem), job["column"], job["answer"])
        else:
            tests = job[job["column"]]
            run = await testing.run_tests(sandbox(), problem, tests, job["answer"], policy="grade", first=True)
        state.store.set(GRADE_KEY, run.model_dump())
        return state

    return solve
