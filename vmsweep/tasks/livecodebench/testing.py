"""Run an answer's tests in the sample's sandbox, and collect the evidence."""

import secrets
from pathlib import Path
from typing import Literal

from inspect_ai.util import SandboxUnavailableError, sandbox, store

from vmsweep.records import sandbox as sandbox_records
from vmsweep.records.evidence import RunEvidence
from vmsweep.tasks.livecodebench.problems import Problem

TEST_SECONDS = 30
KEPT_OUTPUT = 8000  # characters, from both ends

_HARNESS = Path(__file__).with_name("harness.py").read_text()


def seconds_allowed() -> int:
    return round(TEST_SECONDS * store().get(sandbox_records.STORE_KEY, {"time_factor": 1})["time_factor"])


async def run_tests(
    problem: Problem, tests: str, answer: str, *, policy: Literal["open", "reset", "grade"], first: bool
) -> RunEvidence:
    """`first`: no model-written code has run in this sandbox, so any fault in it is ours."""
    mark = secrets.token_hex(8)
    parts = [mark, policy, problem.entry_point, problem.stub, tests, answer]
    run = RunEvidence()
    try:
        # On standard input: a command line holds at most 128 KiB per argument.
        stdin = "\0".join(parts).encode(errors="replace")
        result = await sandbox().exec(
            ["python3", "-c", _HARNESS], stdin, timeout=seconds_allowed(), timeout_retry=False
        )
        run.exit_code, printed = result.returncode, result.stdout + result.stderr
    except TimeoutError as timeout:
        run.timed_out, printed = True, getattr(timeout, "truncated_output", None) or ""
    except SandboxUnavailableError as error:
        return RunEvidence(broke=str(error))
    except PermissionError as error:
        printed = str(error)

    def reported(fact: str) -> bool:
        nonlocal printed
        before, printed = printed, printed.replace(f"\n{mark} {fact}\n", "")
        return before != printed

    started, run.tampered, run.tests_passed = map(reported, ["started", "tampered", "tests_passed"])
    run.output = _shortened(printed)
    if started or run.timed_out:
        return run
    if first:
        raise RuntimeError(f"Python did not start in the sandbox: {run.output or 'it printed nothing'}")
    return RunEvidence(broke="Python no longer starts in it", output=run.output)


def _shortened(text: str) -> str:
    if len(text) <= KEPT_OUTPUT:
        return text
    half = KEPT_OUTPUT // 2
    return f"{text[:half]}\n[{len(text) - KEPT_OUTPUT} characters left out]\n{text[-half:]}"
