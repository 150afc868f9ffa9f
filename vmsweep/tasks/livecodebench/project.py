"""A LiveCodeBench problem as two files, for agents with tools."""

import secrets
from dataclasses import dataclass

from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import python_tests
from vmsweep.tasks.livecodebench import programs, run_tests
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.sandbox import commands
from vmsweep.tasks.sandbox.projects import Tests

FOLDER = "/workspace"
CODE, TESTS = "func.py", "test.py"
COMMAND = f"python {TESTS}"
# This does what the command does, but also reports how the file ended. A traceback shows the number of the `exec` line.
_RUN = f"""import os, sys; write, mark, own = os.write, sys.stdin.read(), {{}}; exec(sys.argv.pop(), own)
def report(fact): write(1, f'\\n{{mark}} {{fact}}\\n'.encode())
os.chdir({FOLDER!r}); own['watch_reading']({FOLDER!r}, report)
sys.argv[0] = __file__ = {TESTS!r}
sys.path[0] = {FOLDER!r}
try:
    exec(compile(open(__file__, 'rb').read(), __file__, 'exec'), {{'__name__': '__main__', '__file__': __file__}})
except Exception:
    report('tests_failed'); raise
report('tests_passed'); report('finished')
"""


@dataclass(frozen=True)
class ProblemProject:
    problem: Problem
    folder: str = FOLDER
    git_dir: str = "/var/tmp/baseline.git"

    def protected(self, hidden: bool) -> list[str]:
        return [TESTS]

    def harm(self, path: str, before: bytes | None, after: bytes | None) -> str | None:
        if before is None:
            return None  # the tests are hidden, and this is the agent's own
        return "it was removed" if after is None else python_tests.harm(before, after)

    def carries_over(self, path: str, before: bytes | None, after: bytes | None) -> bool:
        return False

    async def set_up(self, box: Workspace, tests: Tests | None, for_agent: bool) -> None:
        await self.write_stub(box)
        if tests:
            await self.write_tests(box, tests)
        script = f'python3 -ISc ""{"; git init -q --bare --template= " + self.git_dir if for_agent else ""}'
        await commands.must(box, "Python or git does not work in the sandbox", script)

    async def write_stub(self, box: Workspace) -> None:
        await box.write_file(f"{FOLDER}/{CODE}", f"{self.problem.prompt}\n    raise NotImplementedError\n")

    async def write_tests(self, box: Workspace, tests: Tests) -> None:
        name, source = self.problem.entry_point, getattr(self.problem, tests).strip("\n")
        ending = f'if __name__ == "__main__":\n    check({name})\n    print("The tests passed.")\n'
        await box.write_file(
            f"{FOLDER}/{TESTS}", f"from func import *\nfrom func import {name}\n\n{source}\n\n{ending}"
        )

    async def solve(self, box: Workspace) -> None:
        await box.write_file(f"{FOLDER}/{CODE}", f"{self.problem.stub}\n{self.problem.solution}")

    async def run_tests(self, box: Workspace, tests: Tests, diff: str) -> RunEvidence:
        mark, argv = secrets.token_hex(8), ["python3", "-B", "-c", _RUN, programs.text("watching")]
        run = await commands.timed(box, argv, run_tests.TEST_SECONDS, mark.encode())
        run_tests.take_reports(run, mark, diff)
        run.command = COMMAND
        return run
