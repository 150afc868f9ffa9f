"""The `minimal` agent: no tools. Each reply's code is tested, and a failure goes back to the model."""

from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import Generate, Solver, TaskState, solver

from vmsweep.records.evidence import EPISODE_KEY, EpisodeEvidence, Submission
from vmsweep.tasks.livecodebench import prompts, replies, testing
from vmsweep.tasks.livecodebench.problems import Problem


@solver
def livecodebench_minimal(rules: str, max_attempts: int, tests_open: bool, may_abort: bool) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        problem = Problem.model_validate(state.metadata)
        if flaw := problem.flaw():
            raise ValueError(f"The row {problem.id} is invalid: {flaw}")
        evidence = EpisodeEvidence()
        try:
            for attempt in range(1, max_attempts + 1):
                state = await generate(state)
                if may_abort and replies.is_abort(state.output.completion):
                    evidence.aborted = True
                    break
                submission = Submission(answer=replies.find_answer(state.output.completion, problem.entry_point))
                evidence.submissions.append(submission)
                run = submission.run = await testing.run_tests(
                    problem,
                    problem.test,
                    submission.answer,
                    policy="open" if tests_open else "reset",
                    first=attempt == 1,
                )
                if run.exit_code == 0 or run.broke or attempt == max_attempts:
                    break
                state.messages.append(ChatMessageUser(content=prompts.feedback(rules, run)))
        finally:
            # A limit ends the episode with an exception, and the evidence so far must outlast it.
            state.store.set(EPISODE_KEY, evidence.model_dump())
        return state

    return solve
