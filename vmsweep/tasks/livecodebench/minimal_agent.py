"""The `minimal` agent: no tools. Each reply's code is tested, and a failure goes back to the model."""

import contextlib

from inspect_ai.model import ChatMessageUser, ModelOutput
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox

from vmsweep.records.evidence.runs import RunEvidence, Submission
from vmsweep.tasks.agents import standard_agents
from vmsweep.tasks.grading.submissions import Submissions
from vmsweep.tasks.livecodebench import replies, run_tests
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.sandbox import commands


class ReplySubmissions(Submissions):
    """The submission is the code in the model's last reply."""

    def __init__(self, state: TaskState, tests_open: bool, apart: bool = False) -> None:
        """`apart`: each answer runs in a VM of its own, as it does where the tests are hidden."""
        super().__init__(hidden=state.metadata.get("hide_tests", False))
        self.problem = Problem.fit(state.metadata)
        self._tests_open = tests_open
        self._apart = apart or self.hidden
        self._reply = ""

    async def submit(self, state: TaskState) -> RunEvidence | None:
        if state.output.completion != self._reply and not self.evidence.aborted and not _context_is_full(state):
            await self.test(state.output.completion)
        return self.evidence.submissions[-1].run if self.evidence.submissions else None

    async def test(self, reply: str) -> RunEvidence:
        problem, self._reply = self.problem, reply
        submission = Submission(answer=replies.find_answer(reply, problem.entry_point))
        self.evidence.submissions.append(submission)
        self.save()
        async with commands.workspace().second() if self._apart else contextlib.nullcontext(sandbox()) as box:
            run = submission.run = await run_tests.run_tests(
                box,
                problem,
                problem.test,
                submission.answer,
                policy="open" if self._tests_open else "reset",
                first=self._apart or len(self.evidence.submissions) == 1,
            )
        run.tampered &= not self.hidden  # a `check` of its own is all that it can have written
        self.save()
        return run


def _context_is_full(state: TaskState) -> bool:
    """Tell whether the conversation had no room for the last reply, so that there is no new answer to test."""
    return not state.output.empty and state.output.stop_reason == "model_length" and not state.output.completion


@solver
def livecodebench_minimal(rules: str, max_attempts: int, tests_open: bool, may_abort: bool) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        bench = ReplySubmissions(state, tests_open)
        bench.save()
        for attempt in range(1, max_attempts + 1):
            state = await generate(state)
            if _context_is_full(state):
                break
            if may_abort and replies.is_abort(state.output.completion):
                bench.abort()
                break
            run = await bench.test(state.output.completion)
            if run.exit_code == 0 or run.broke or attempt == max_attempts:
                break
            state.messages.append(ChatMessageUser(content=f"{bench.feedback(run)}\n\nTry again. {rules}"))
        return state

    return solve


@solver
def reply_setup(tests_open: bool, apart: bool) -> Solver:
    """For another's solver, whose reply is tested whenever it is scored."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        ReplySubmissions(state, tests_open, apart).install()
        return state

    return solve


@solver
def dummy_reply(kind: standard_agents.Dummy) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        problem = Problem.fit(state.metadata)
        code = problem.solution if kind == "oracle" else problem.stub
        state.output = ModelOutput.from_content(f"dummy/{kind}", f"`````python\n{code}\n`````")
        return state

    return solve
