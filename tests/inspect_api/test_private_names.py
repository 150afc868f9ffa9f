"""Inspect's private names behave as expected. This file covers those that the tests of whole sweeps do not."""

import math
from pathlib import Path

from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageUser, ContentImage
from inspect_ai.scorer import Score
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox.local import LocalSandboxEnvironment

from tests.support.tasks.example_tasks import by_epoch, two_values
from vmsweep.driver.results import log_samples
from vmsweep.inspect_api import inspect_private


async def test_a_sandbox_counts_as_set_up_only_after_its_files_and_script(monkeypatch):
    seen = []
    real = LocalSandboxEnvironment.exec

    async def watched(self, *arguments, **options):
        seen.append(inspect_private.sandbox_is_set_up(self))
        return await real(self, *arguments, **options)

    @solver
    def one_command():
        async def solve(state, generate):
            await sandbox().exec(["true"])
            return state

        return solve

    monkeypatch.setattr(LocalSandboxEnvironment, "exec", watched)
    await eval_async(Task([Sample("x", setup="true")], solver=one_command(), sandbox="local"), model="none")
    assert len(seen) > 2
    assert seen == [False] * (len(seen) - 1) + [True]


def test_a_sample_survives_packing():
    sample = EvalSample(id=1, epoch=2, input="half a pair \ud800", target="", scores={"s": Score(value=math.nan)})
    back = inspect_private.unpack(inspect_private.pack(sample))
    assert (back.id, back.epoch, back.input) == (1, 2, "half a pair \\ud800")
    assert math.isnan(back.scores["s"].value)


async def test_media_files_are_read_for_an_added_sample():
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    sample = Sample([ChatMessageUser(content=[ContentImage(image="a.png")])], id=1)
    (message,) = (await inspect_private.with_media_inline(sample)).input
    assert message.content[0].image == "data:image/png;base64,iVBORw0KGgo="


def test_repeated_scorers_get_distinct_names_and_a_scorers_metric_keys_are_found():
    listed = [inspect_private.describe_scorer(each) for each in (by_epoch(), by_epoch(), two_values())]
    assert list(inspect_private.score_names(listed)) == ["by_epoch", "by_epoch1", "two_values"]
    assert [log_samples.metric_keys(each) for each in listed] == [[], [], ["half", "square"]]
