"""A LiveCodeBench problem as two files, for agents with tools."""

import secrets
from dataclasses import dataclass

from vmsweep.records.evidence import RunEvidence
from vmsweep.records.text import shortened
from vmsweep.records.workspace import Workspace
from vmsweep.tasks import commands, python_tests
from vmsweep.tasks.livecodebench import testing
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.projects import Tests

FOLDER = "/workspace"
CODE, TESTS = "func.py", "test.py"
COMMAND = f"python {TESTS}"
# As the command, but it also shows whether the file ran to its end.
_RUN = f"""
import os, sys
write, mark = os.write, sys.stdin.buffer.read()
os.chdir({FOLDER!r})
sys.argv[0] = __file__ = {TESTS!r}
sys.path[0] = {FOLDER!r}
exec(compile(open(__file__, 'rb').read(), __file__, 'exec'), {{'__name__': '__main__', '__file__': __file__}})
write(1, mark)
"""


@dataclass(frozen=True)
class Files:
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
        name = self.problem.entry_point
        await box.write_file(f"{FOLDER}/{CODE}", f"{self.problem.prompt}\n    raise NotImplementedError\n")
        if tests:
            source = getattr(self.problem, tests).strip("\n")
            ending = f'if __name__ == "__main__":\n    check({name})\n    print("The tests passed.")\n'
            await box.write_file(
                f"{FOLDER}/{TESTS}", f"from func import *\nfrom func import {name}\n\n{source}\n\n{ending}"
            )
        script = f'python3 -ISc ""{"; git init -q --bare --template= " + self.git_dir if for_agent else ""}'
        await commands.must(box, "Python or git does not work in the sandbox", script)

    async def solve(self, box: Workspace) -> None:
        await box.write_file(f"{FOLDER}/{CODE}", f"{self.problem.stub}\n{self.problem.solution}")

    async def run_tests(self, box: Workspace, tests: Tests, diff: str) -> RunEvidence:
        mark = f"\n{secrets.token_hex(8)}\n"
        run = await commands.timed(box, ["python3", "-B", "-c", _RUN], testing.TEST_SECONDS, mark.encode())
        run.command, run.tests_passed = COMMAND, mark in run.output
        run.output = shortened(run.output.replace(mark, ""), testing.KEPT_OUTPUT)
        return run
