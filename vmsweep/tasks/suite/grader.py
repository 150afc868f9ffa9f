"""Score the episodes of a suite's cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from inspect_ai.log import EvalSample
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer, stderr
from inspect_ai.solver import TaskState

from vmsweep.contracts.grader import Grader
from vmsweep.records.evidence.runs import RESULT_KEY
from vmsweep.tasks.agents import shell_tasks
from vmsweep.tasks.grading import scorers, verdicts
from vmsweep.tasks.grading.forgery import decision
from vmsweep.tasks.sandbox import commands
from vmsweep.tasks.suite import run_case


@scorer(metrics=[accuracy(), stderr()])
def checks() -> Scorer:
    """Score 1 if every check of the case holds and the result was not forged."""

    async def score(state: TaskState, target: Target) -> Score:
        row = run_case.SuiteRow.model_validate(state.metadata)
        # An agent's work is checked in the scorer, because a scorer runs even after a limit has ended the episode.
        if row.prompt:
            earlier = shell_tasks.stored_result(dict(state.store.items()))
            result = await run_case.SuiteChecker(row, state.output.completion).examine(commands.workspace())
            result.earlier_signs = decision.signs(earlier)
            state.store.set(RESULT_KEY, result.model_dump())
        result = shell_tasks.stored_result(dict(state.store.items()))
        return Score(value=int(shell_tasks.counted_value(result) or 0), explanation=shell_tasks.explanation(result))

    return score


@dataclass(frozen=True)
class SuiteGrader(Grader):
    """This grader runs no jobs. A case has no known solution, so reading the suite's file is its only validation."""

    def scorers(self) -> list[Scorer]:
        return [checks(), *scorers.outcome_scorers()]

    def verdict(self, episode: EvalSample, grades: Sequence[EvalSample]) -> dict[str, Score]:
        result = shell_tasks.stored_result(episode.store)
        value, verdict = shell_tasks.verdict(episode, result)
        return {
            "checks": Score(value=int(value), explanation=verdict.reason),
            **verdicts.outcome_scores(verdict, decision.signs(result)),
        }
