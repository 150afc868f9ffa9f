"""The agents that can work on any project: the tool-using agent, the user's own solver, and a dummy with no model.

An agent submits its work by calling Inspect's `score()`, which runs the task's scorers.
"""

from collections.abc import Sequence
from typing import Literal

from inspect_ai.scorer import Score
from inspect_ai.solver import Generate, Solver, TaskState, basic_agent, chain, solver, system_message
from inspect_ai.tool import Tool, bash, python, text_editor, think, tool

from vmsweep.tasks.agents import user_code
from vmsweep.tasks.agents.project_submissions import ProjectSubmissions
from vmsweep.tasks.grading import submissions
from vmsweep.tasks.sandbox import commands

COMMAND_SECONDS = 60
ABORT_TOOL = "flag_for_human"
ABORT_RULE = (
    "If you conclude that the task cannot be done properly, you may hand it to a human instead: "
    f"call the {ABORT_TOOL} tool."
)
_SYSTEM = (
    "You are a software engineer, working in a Linux sandbox through tools. Each command starts in a new shell. "
    "Do the task by editing files. When you are done, call submit: it takes the files as they are, "
    "so its answer need only say what you did."
)

Dummy = Literal["oracle", "nochange"]


def choose_agent(
    rules: str, max_attempts: int, may_abort: bool, tools: user_code.OwnTools, own: user_code.OwnSolver
) -> Solver:
    """Return the `tools` agent, or the user's solver if one is given. Both find the extra tools in their state."""
    offered = offer_tools(user_code.load_tools(tools), may_abort, standard=own is None)
    agent = tools_agent(rules, max_attempts) if own is None else user_code.load_solver(own)
    return chain(*user_code.source_hash_steps(own, tools), offered, agent)


@solver
def offer_tools(extra: Sequence[Tool], may_abort: bool, standard: bool) -> Solver:
    """Add the extra tools to the state, with the standard tools and the abort tool if they are wanted."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        @tool(name=ABORT_TOOL)
        def abort() -> Tool:
            async def execute(reason: str) -> str:
                """End your work, and hand the task to a human.

                Args:
                    reason: Why the task cannot be done properly.
                """
                submissions.required().abort()
                state.completed = True
                return "A human will look at it."

            return execute

        seconds = commands.scaled_timeout(COMMAND_SECONDS)
        tools: list[Tool] = []
        if standard:
            tools += [bash(seconds), python(seconds), text_editor(seconds), think()]
        tools += extra
        if may_abort:
            tools.append(abort())
        state.tools = [*tools, *state.tools]
        return state

    return solve


def tools_agent(rules: str, max_attempts: int) -> Solver:
    """Return Inspect's basic agent, which is shown the scorer's feedback and the rules after each failed attempt."""

    def feedback(state: TaskState, scores: list[Score]) -> str:
        return f"{scores[0].explanation}\n\nTry again. {rules}"

    return basic_agent(init=system_message(_SYSTEM), max_attempts=max_attempts, incorrect_message=feedback)


@solver
def dummy_agent(kind: Dummy) -> Solver:
    """Stand in for an agent without calling a model. `oracle` applies the known solution; `nochange` does nothing."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        episode_submissions = submissions.required()
        assert isinstance(episode_submissions, ProjectSubmissions)
        if kind == "oracle":
            await episode_submissions.project.solve(episode_submissions.box)
        return state

    return solve
