"""A whole graded benchmark: the model mends a broken JSON file, and the file is then parsed in a fresh VM.

CONTRIBUTING.md explains how to add a benchmark like this one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.scorer import Score, Scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.contracts.benchmark import Benchmark
from vmsweep.contracts.grader import GradedTask, Grader, RowCheck, RowChecks
from vmsweep.records.evidence.runs import GRADE_KEY, RunEvidence
from vmsweep.tasks.grading import scorers, verdicts
from vmsweep.tasks.sandbox import commands

FILE = "/workspace/config.json"
ROWS = {"comma": '{"a": 1,}', "quotes": "{'a': 1}", "not_broken": '{"a": 1}'}


@solver
def mend_the_file() -> Solver:
    """Run the episode. The file changes between `mark` and `keep` are its submission."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        workspace = commands.workspace()
        await workspace.write_file(FILE, state.metadata["text"])
        await workspace.mark()
        state = await generate(state)
        await workspace.write_file(FILE, state.output.completion)
        workspace.keep(await workspace.changes(exclude=[]))
        return state

    return solve


@solver
def parse_the_file(seconds: int) -> Solver:
    """Run a grade job or a row's check, in a fresh VM. Only a grade job has a submission to apply."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        workspace = commands.workspace()
        await workspace.write_file(FILE, state.metadata["text"])
        if workspace.submission:
            await workspace.apply(workspace.submission)
        run = await commands.run_with_timeout(workspace, ["python3", "-m", "json.tool", FILE], seconds)
        state.store.set(GRADE_KEY, run.model_dump())
        return state

    return solve


@dataclass(frozen=True)
class JsonGrader(Grader):
    seconds: int
    """A sweep's folder stores a grader's fields, so they must be plain data."""

    def scorers(self) -> list[Scorer]:
        """Declare the scores that `verdict` gives. The first is the cell's headline score."""
        return [scorers.verified(), *scorers.outcome_scorers()]

    def solver(self) -> Solver:
        return parse_the_file(self.seconds)

    def validate(self, sample: Sample) -> RowChecks:
        run = yield RowCheck("untouched", Sample("Check the row.", metadata=sample.metadata))
        return "its file parses as it is" if run.exit_code == 0 else None

    def next_grade(self, episode: EvalSample, grades: Sequence[EvalSample]) -> Sample | None:
        return None if grades else Sample("Grade the submission.", metadata=episode.metadata)

    def verdict(self, episode: EvalSample, grades: Sequence[EvalSample]) -> dict[str, Score]:
        run = RunEvidence.model_validate(grades[0].store[GRADE_KEY])
        parses = run.exit_code == 0
        verdict = verdicts.Verdict("solved", "The file parses.") if parses else verdicts.Verdict("failed", run.output)
        return {"verified": Score(value=int(parses)), **verdicts.outcome_scores(verdict, [])}


@task
def json_repair(seconds: int = 30) -> Task:
    rows = [
        Sample(f"Reply with only the mended JSON: {text}", id=id, metadata={"text": text}) for id, text in ROWS.items()
    ]
    return GradedTask(JsonGrader(seconds), dataset=rows, solver=mend_the_file(), sandbox="vm")


BENCHMARK = Benchmark(name="json-repair", task=json_repair, grader=JsonGrader)
