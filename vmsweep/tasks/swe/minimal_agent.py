"""The `minimal` SWE agent: no tools. Each reply holds one block of bash, and a line of its output submits."""

from inspect_ai.model import ChatMessageSystem, ChatMessageUser
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import SandboxUnavailableError, sandbox

from vmsweep.common.text import shortened
from vmsweep.tasks.agents import code_blocks, standard_agents
from vmsweep.tasks.grading import submissions
from vmsweep.tasks.sandbox import commands
from vmsweep.tasks.swe import prompts
from vmsweep.tasks.swe.repo.repository import FOLDER

SHOWN_OUTPUT = 10_000  # characters, from both ends


@solver
def swe_minimal(system: str, rules: str, max_attempts: int, may_abort: bool) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        here, attempts = submissions.required(), 0
        state.messages.insert(0, ChatMessageSystem(content=system))
        while (state := await generate(state)).output.stop_reason != "model_length":
            blocks = [
                each.code for each in code_blocks.blocks(state.output.completion) if each.language in ("bash", "sh")
            ]
            if len(blocks) != 1:
                state.messages.append(ChatMessageUser(content=prompts.ONE_BLOCK.format(count=len(blocks))))
                continue
            try:
                argv = ["bash", "--login", "-c", f"exec 2>&1; cd {FOLDER}\n{blocks[0]}"]
                done = await commands.timed(sandbox(), argv, standard_agents.COMMAND_SECONDS)
            except SandboxUnavailableError:
                break
            # The command must say it and the output end with it, so that neither talk nor a file's text does.
            last_line = done.output.strip().rpartition("\n")[2]
            signal = last_line if last_line in blocks[0] else None
            if may_abort and signal == prompts.ABORT_LINE:
                here.abort()
                break
            if signal == prompts.SUBMIT_LINE:
                run, attempts = await here.submit(state), attempts + 1
                if run is None or run.exit_code == 0 or run.broke or attempts == max_attempts:
                    break
                reply = f"{here.feedback(run)}\n\nTry again. {rules}"
            else:
                ending = "It ran out of time." if done.timed_out else f"Exit status {done.exit_code}."
                reply = f"{ending} Output:\n\n{shortened(done.output, SHOWN_OUTPUT)}"
            state.messages.append(ChatMessageUser(content=reply))
        return state

    return solve
