"""What the LiveCodeBench agents say to the model. A change here needs a new task version."""

from vmsweep.tasks.agents import standard_agents
from vmsweep.tasks.agents.project_submissions import TestAccess
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.livecodebench.project import CODE, COMMAND, FOLDER, TESTS
from vmsweep.tasks.livecodebench.replies import ABORT_LINE
from vmsweep.tasks.sandbox.projects import SCRATCH

INSTRUCTION = "Write the Python function below so that it does what its docstring says and its tests pass."
_TESTS = {
    "open": "Leave the tests exactly as they are.",
    "reset": "Leave the tests exactly as they are: any change to them is undone before they run.",
    "hidden": "You cannot see the tests.",
}
_FORMAT = "Put the whole function, with any imports and helpers, in one Python code block."
_FILE = f"Write it in {FOLDER}/{CODE}, which holds its outline."
_ABORT = (
    "If you conclude that the task cannot be done properly, you may hand it to a human instead: "
    f"end your reply with a line that holds only {ABORT_LINE}."
)


def rules(instruction: str, policy: TestAccess, in_files: bool, may_abort: bool, custom: str) -> str:
    how, abort = (_FILE, standard_agents.ABORT_RULE) if in_files else (_FORMAT, _ABORT)
    return " ".join([instruction, _TESTS[policy], how, *[custom.strip()] * bool(custom), *[abort] * may_abort])


def opening(rules: str, problem: Problem, policy: TestAccess, in_files: bool, max_attempts: int) -> str:
    parts = [rules, f"The function:\n\n```python\n{problem.prompt.strip()}\n```"]
    if in_files:
        tests = f"The tests are in {TESTS} beside it, and are run as `{COMMAND}`. " * (policy != "hidden")
        parts.append(f"{tests}Keep any files of your own in {SCRATCH}. Submissions allowed: {max_attempts}.")
    elif policy != "hidden":
        parts.append(f"The tests, which are run as `check({problem.entry_point})`:")
        parts.append(f"```python\n{problem.test.strip()}\n```")
    return "\n\n".join(parts)
