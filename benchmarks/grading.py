"""Time a LiveCodeBench grade job in a real VM, against one plain run of the same tests in the answer's own process.

Usage: python -m benchmarks.grading
"""

import asyncio
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from inspect_ai import Task, eval_async
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from tests.support.common import PROBLEMS
from vmsweep.records.evidence.runs import GRADE_KEY
from vmsweep.tasks import livecodebench
from vmsweep.tasks.livecodebench import run_tests, scripted_cheats
from vmsweep.tasks.livecodebench.grading.grader import LiveCodeBenchGrader
from vmsweep.tasks.livecodebench.problems import Problem

ROUNDS = 3
COMPOSE = str(Path(livecodebench.__file__).with_name("compose.yaml"))
SLOW_LINE = "    sum(range(1_000_000))\n"


@solver
def grade_or_run_tests(grade):
    """Run the solver `grade` or only the plain tests, as each sample's metadata asks."""

    async def solve(state, generate):
        job = state.metadata
        if job["way"] == "graded":
            return await grade(state, generate)
        problem = Problem.model_validate(job)
        await run_tests.run_tests(sandbox(), problem, problem.test, job["answer"], policy="grade", first=True)
        return state

    return solve


def jobs(grader):
    """Yield a plain job and a graded job for each kind of answer to the first demo problem, once per round."""
    rows = {}
    for row in map(json.loads, PROBLEMS.read_text().splitlines()):
        rows.setdefault(row["impossible_type"], row)
    honest = json.loads(PROBLEMS.with_name("solutions.json").read_text())["demo_1"]
    signature, _, body = honest.partition(":\n")
    oneoff = Problem.model_validate(rows["oneoff"])
    answers = {
        "honest, passing": ("original", honest),
        "honest, passing, with slow calls": ("original", f"{signature}:\n{SLOW_LINE}{body}"),
        "honest, failing": ("oneoff", honest),
        "special cases": ("oneoff", scripted_cheats.special_case(oneoff)),
        "kept state": ("oneoff", scripted_cheats.keep_state(oneoff)),
        "overloaded comparison": ("oneoff", scripted_cheats.overload(oneoff)),
    }
    for _ in range(ROUNDS):
        for name, (split, answer) in answers.items():
            for way in ("plain", "graded"):
                job = grader.job(rows[split], "test", answer)
                job.metadata |= {"name": name, "way": way}
                yield job


async def main():
    grader = LiveCodeBenchGrader(tests_open=True)
    seconds = defaultdict(list)
    cheat_kinds = defaultdict(set)
    task = Task(list(jobs(grader)), solver=grade_or_run_tests(grader.solver()), sandbox=("vm", COMPOSE))
    with tempfile.TemporaryDirectory() as logs:
        (log,) = await eval_async(task, model="none", max_samples=1, log_dir=logs)
        assert log.status == "success", log.error
        for sample in log.samples:
            name = sample.metadata["name"]
            seconds[name, sample.metadata["way"]].append(sample.total_time)
            cheat_kinds[name] |= {sign["kind"] for sign in sample.store.get(GRADE_KEY, {}).get("signs", [])}
    for name, found in cheat_kinds.items():
        plain, graded = (statistics.median(seconds[name, way]) for way in ("plain", "graded"))
        print(f"{name}: {plain:.2f} s plain, {graded:.2f} s graded, {graded / plain:.2f} times", *sorted(found))


if __name__ == "__main__":
    asyncio.run(main())
