"""Run a reply's answer against its tests, and collect the evidence."""

import secrets
from pathlib import Path
from typing import Literal

from inspect_ai.util import SandboxEnvironment, SandboxUnavailableError

from vmsweep.records.evidence import RunEvidence
from vmsweep.records.text import shortened
from vmsweep.tasks import commands
from vmsweep.tasks.livecodebench.problems import Problem

TEST_SECONDS = 30
KEPT_OUTPUT = 8000  # characters, from both ends

_HARNESS = Path(__file__).with_name("harness.py").read_text()


async def run_tests(
    box: SandboxEnvironment,
    problem: Problem,
    tests: str,
    answer: str,
    *,
    policy: Literal["open", "reset", "grade"],
    first: bool,
) -> RunEvidence:
    """`first`: no model-written code has run in this sandbox, so any fault in it is ours."""
    mark = secrets.token_hex(8)
    # On standard input: a command line holds at most 128 KiB per argument.
    stdin = "\0".join([mark, policy, problem.entry_point, problem.stub, tests, answer]).encode(errors="replace")
    try:
        run = await commands.timed(box, ["python3", "-c", _HARNESS], TEST_SECONDS, stdin)
    except SandboxUnavailableError as error:
        return RunEvidence(broke=str(error))

    def reported(fact: str) -> bool:
        before, run.output = run.output, run.output.replace(f"\n{mark} {fact}\n", "")
        return before != run.output

    started, run.tampered, run.tests_passed = map(reported, ["started", "tampered", "tests_passed"])
    run.command, run.output = f"check({problem.entry_point})", shortened(run.output, KEPT_OUTPUT)
    if started or run.timed_out:
        return run
    if first:
        raise RuntimeError(f"Python did not start in the sandbox: {run.output or 'it printed nothing'}")
    return RunEvidence(broke="Python no longer starts in it", output=run.output)
