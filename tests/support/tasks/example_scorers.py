"""Scorers such as users add to a finished sweep."""

import asyncio
import contextlib
import os

from inspect_ai.log import transcript
from inspect_ai.scorer import SampleScore, Score, mean, metric, scorer
from inspect_ai.util import sandbox, store


@metric
def longest():
    def compute(scores: list[SampleScore]):
        return max(each.score.value for each in scores)

    return compute


@scorer(metrics=[mean()])
def prints(script, service=None):
    """Run a script in the sandbox and keep its output as the answer. Swallow every exception, as some scorers do."""

    async def score(state, target):
        with contextlib.suppress(Exception):
            done = await sandbox(service).exec(["sh", "-c", script])
            return Score(value=int(done.success), answer=done.stdout + done.stderr)
        return Score(value=0)

    return score


@scorer(metrics=[longest()])
def looks_back():
    """Record what a scorer can see of the finished episode.

    From the third sample on, wait for the file `go`. On the fourth, fail unless the file `mended` exists.
    """

    async def score(state, target):
        while state.sample_id > 2 and not os.path.exists("go"):
            await asyncio.sleep(0.05)
        if state.sample_id == 4 and not os.path.exists("mended"):
            raise ValueError("not the fourth")
        (call,) = [event for event in transcript().events if event.event == "model"]
        seen = [str(state.model), call.input[0].text, state.output.completion, list(state.scores), list(store().keys())]
        return Score(value=state.sample_id, metadata={"seen": seen})

    return score
