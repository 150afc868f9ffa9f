"""What the check for forged results adds to a Harbor verifier's time, in episodes that need no further trial.

Usage: python -m benchmarks.forgery. docs/guides/tasks/harbor.md gives the latest figures.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time

from tests.support.common import output, sandboxes
from tests.support.tasks.harbor_tasks import CAT, PIP_INSTALL, USES_PACKAGE, reward_if, task, wheel
from vmsweep.tasks.harbor import verifier
from vmsweep.tasks.harbor.rows import TESTS, HarborPhase, HarborRow
from vmsweep.tasks.sandbox import uploads

ROUNDS = 5
UNITTEST = reward_if("python3 -c 'import unittest; unittest.TestCase().assertTrue(open(\"answer\").read())'")
MANY_FILES = "mkdir many; cd many; seq -f %g.py 500 | xargs touch"
EPISODES = [
    ("one answer file, and a verifier of one `cat`", "echo 42 > answer", CAT),
    ("one answer file, and a verifier in Python", "true", UNITTEST),
    ("a pip install, and a verifier in Python", PIP_INSTALL, USES_PACKAGE),
    ("500 more files, and a verifier in Python", MANY_FILES, UNITTEST),
]


async def seconds(box, changes, row, checked):
    """Time one verification in a fresh VM, as an episode's is."""
    async with box.second() as fresh:
        start = time.perf_counter()
        if checked:
            await fresh.mark()
        marking = time.perf_counter() - start
        await fresh.apply(changes)
        start = time.perf_counter()
        result, _ = await (verifier.HarborChecker(row, "").examine(fresh) if checked else verifier.verify(fresh, row))
        assert (result.value, result.trials) == (1, []), result
        return marking + time.perf_counter() - start


async def main():
    async with sandboxes() as boxes:
        box = boxes["default"]
        wheel(task("t"), "tool")
        await uploads.put(box, [uploads.Upload.of("t/environment", "/workspace")])
        await box.mark()
        for name, work, test in EPISODES:
            task("t", test=test)
            row = HarborRow(verifier=HarborPhase(files=uploads.Upload.of("t/tests", TESTS, scripts=True), seconds=600))
            await output(box, work)
            changes = await box.changes([])
            rounds = [[await seconds(box, changes, row, each) for each in (False, True)] for _ in range(ROUNDS)]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {before:.2f} s unchecked, {after:.2f} s checked, {after / before:.2f} times", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        asyncio.run(main())
